"""Settings that belong to a machine and not to a job, and so come from the environment."""

import math
import os
import re
from collections.abc import Collection
from pathlib import Path

from refine_core.errors import InputError

STORE_PATIENCE = "REFINE_STORE_RETRY_SECONDS"
LEASE = "REFINE_LEASE_SECONDS"
JOIN = "REFINE_JOIN_SECONDS"
SILENCE = "REFINE_SILENCE_SECONDS"
STALL = "REFINE_STALL_SECONDS"
SERVER_PATIENCE = "REFINE_SERVER_WAIT_SECONDS"
LAST_SCRAPE = "REFINE_LAST_SCRAPE_SECONDS"
METRICS_PORT = "REFINE_METRICS_PORT"
RESTARTS = "REFINE_MAX_RESTARTS"
API_KEY = "REFINE_API_KEY"
API_KEY_HOSTS = "REFINE_API_KEY_HOSTS"
SANDBOX_TIME = "REFINE_SANDBOX_SECONDS"
SANDBOX_MEMORY = "REFINE_SANDBOX_MEGABYTES"
_DEFAULTS = {STORE_PATIENCE: 300.0, LEASE: 30.0, JOIN: 900.0, SILENCE: 60.0, LAST_SCRAPE: 45.0}
_DEFAULTS[SERVER_PATIENCE] = 240.0  # For a rollout server. Others are waited for only if it is set.
_DEFAULTS[SANDBOX_TIME] = 10.0
_DEFAULTS[STALL] = 1800.0
_SECRET_NAME = re.compile(r"KEY$|KEY_ID$|TOKEN$|SECRET|PASSWORD")
_SHORTEST_SECRET = 8


def seconds(name: str, default: float | None = None) -> float:
    text = os.environ.get(name)
    try:
        value = float(text or default or _DEFAULTS[name])
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise InputError(f"{name} is {text!r}. Set it to a number of seconds above 0.")
    return value


def whole_number(name: str, least: int, most: int, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is not None:
        return default
    # torchrun's range, as in 2:2. One whose ends differ would let the ranks change within a run.
    ends = set(text.split(":"))
    if len(ends) == 1 and (value := ends.pop()).isdecimal() and least <= int(value) <= most:
        return int(value)
    raise InputError(f"{name} is {text!r}. Set it to one number from {least} to {most}.")


def run_label(default: str) -> str:
    """What the metrics call this run."""
    return os.environ.get("REFINE_RUN_LABEL") or default


def scratch() -> Path:
    """Where copies of what is on S3 are kept."""
    if folder := os.environ.get("REFINE_SCRATCH"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "refine"


def secrets(named: Collection[str] = ()) -> dict[str, str]:
    """The variables that look like keys, and the `named` ones. A short value could be any word."""
    return {
        name: value.strip()
        for name, value in os.environ.items()
        if (name in named or _SECRET_NAME.search(name)) and len(value.strip()) >= _SHORTEST_SECRET
    }
