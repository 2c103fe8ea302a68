"""Settings that belong to a machine and not to a job, and so come from the environment."""

import math
import os
from pathlib import Path

from refine_core.errors import InputError

STORE_PATIENCE = "REFINE_STORE_RETRY_SECONDS"
LEASE = "REFINE_LEASE_SECONDS"
JOIN = "REFINE_JOIN_SECONDS"
SILENCE = "REFINE_SILENCE_SECONDS"
_DEFAULTS = {STORE_PATIENCE: 300.0, LEASE: 30.0, JOIN: 900.0, SILENCE: 60.0}


def seconds(name: str, default: float | None = None) -> float:
    text = os.environ.get(name)
    try:
        value = float(text or default or _DEFAULTS[name])
    except ValueError:
        value = math.nan
    if not 0 < value < 1e9:
        raise InputError(f"{name} is {text!r}. Set it to a number of seconds above 0.")
    return value


def scratch() -> Path:
    """Where copies of what is on S3 are kept."""
    if folder := os.environ.get("REFINE_SCRATCH"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "refine"
