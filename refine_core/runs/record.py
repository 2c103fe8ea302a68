"""run.json: the job, its inputs and each stage's state."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from refine_core.config.environment import RESTARTS, whole_number
from refine_core.config.job import Job
from refine_core.errors import InputError, RefineError, excerpt
from refine_core.judges.judge import CACHE
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.jobs.pipelines import by_name
from refine_core.stages.base import Stage, is_own_audit
from refine_core.storage.files import encode, json_text
from refine_core.storage.from_python import placed
from refine_core.storage.journal import JOURNALS
from refine_core.storage.store import Store
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.store import FOLDER, MANIFEST

FORMAT_VERSION = 1
FILE = "run.json"
OWN_TRAINING = "deepspeed's optimizer and scheduler"
_PACKAGES = ("refine-core", "torch", "transformers", "trl", "peft", "math-verify")
_SHARED_KEYS = ("method", "seed")
_MODEL_KEYS = ("model", "chat_template", "precision", OWN_TRAINING)
# These say how to reach a result or how to watch it, not what it is.
_FREE_KEYS = {
    "url",
    "api_key_env",
    "concurrency",
    "timeout",
    "retries",
    "tool_timeout",
    "require_signal",
    "per_device_train_batch_size",
    "gradient_checkpointing",
    "logging_steps",
    "eval_steps",
    "eval_samples",
    "audit.batch_size",
    "audit.gates",
    "vllm_mode",
    "vllm_server_base_url",
    "vllm_gpu_memory_utilization",
    "vllm_enable_sleep_mode",
}

_BY_CONTENT = ("model", "chat_template", "data.train", "data.eval")
_READ_ANEW = (
    ". If the file is the same, it is now read more fully than when the run was stored: name "
    "columns and marks such as `system_prompt` or `weight` in ignore_columns, or give its encoding"
)
_CODE_KEYS = ("function", "scorer", "metrics", "task", "tools", "environment")

State = Literal["pending", "running", "stopped", "failed", "done"]


class StoredWork(NamedTuple):
    """What a restart can build on. Logs, drafts and half a checkpoint come and go without it."""

    stages: int
    """Those that were done when the runner started."""
    step: int
    """Of the stage's newest whole checkpoint."""
    parts: int
    """Of the stage's journals."""
    replies: int
    """A judge's."""

    @classmethod
    def find(cls, stage: str, store: Store, stages: int) -> Self:
        keys = store.list(f"{stage}/{FOLDER}")
        whole = (re.search(rf"/step-([0-9]+)/{re.escape(MANIFEST)}$", key) for key in keys)
        step = max((int(match[1]) for match in whole if match), default=0)
        return cls(stages, step, len(store.list(f"{stage}/{JOURNALS}")), len(store.list(CACHE)))

    def exceeds(self, earlier: "StoredWork") -> bool:
        return any(now > then for now, then in zip(self, earlier, strict=True))


class StageRecord(BaseModel):
    state: State = "pending"
    seconds: float = 0
    summary: dict[str, Any] = {}
    error: str | None = None
    starts: int = 0
    starts_in_vain: int = 0
    """The last starts in a row that stored nothing new, less those that SIGTERM ended."""
    work: StoredWork | None = None
    """What was stored at the stage's last start."""
    token: str = Field(default_factory=lambda: secrets.token_hex(8))
    """New whenever the stage starts over, so that a machine knows its old files for stale."""

    def count_start(self, name: str, work: StoredWork) -> bool:
        """Note a start, and return whether the one before it stored anything new.

        It gives up if too many in a row have not, since a pod that always runs out of memory would
        hold its GPUs for ever. `state` must still say how the last start ended.
        """
        has_stored = self.work is not None and work.exceeds(self.work)
        if has_stored or self.work is None:
            self.starts_in_vain = 0
        elif self.state != "stopped":
            self.starts_in_vain += 1
        self.work = work
        if self.starts_in_vain > whole_number(RESTARTS, 0, 10**6, default=10**6):
            cause = self.error or "it was killed, which is most often for want of memory."
            raise RefineError(
                f"The stage {name} was started {self.starts_in_vain} times and stored nothing new, "
                f"so the run gives up. The last time: {cause}\nMend that, then run it again."
            )
        self.starts += 1
        return has_stored


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    job: dict[str, Any]
    inputs: dict[str, str]
    packages: dict[str, str]
    stages: dict[str, StageRecord]
    redone: list[str] = []
    """Each `--redo` that this run has been given."""

    @classmethod
    def new(cls, job: Job, inputs: dict[str, str], stages: dict[str, StageRecord]) -> Self:
        packages = {name: version(name) for name in _PACKAGES}
        return cls(job=job.model_dump(mode="json"), inputs=inputs, packages=packages, stages=stages)

    @classmethod
    def read(cls, workspace: Workspace) -> Self:
        path = workspace.store.uri(FILE)
        if (content := workspace.store.read(FILE)) is None:
            raise InputError(
                f"{workspace.store.uri()} is not a run: it has no {FILE}. Give a run's output."
            )
        try:
            stored = json.loads(content)
            if stored["format_version"] <= FORMAT_VERSION:
                return cls.model_validate(stored | {"job": placed(stored["job"], workspace.store)})
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or pick another output.") from None
        raise InputError(f"{path} was written by a newer Refine. Upgrade to open it.")

    def write(self, workspace: Workspace) -> None:
        workspace.check_owner()
        workspace.store.write(FILE, encode(json_text(self.model_dump(mode="json"))))

    @property
    def training_stages(self) -> list[str]:
        return [name for name in [*self.stages][:-1] if not is_own_audit(name)]

    def require_done(self, names: Iterable[str], run: str | Path) -> None:
        if unfinished := [name for name in names if self.stages[name].state != "done"]:
            raise InputError(
                f"{run} has not finished its stage {unfinished[0]}. Run its job again."
            )

    def stored_job(self) -> Job:
        """Keys that were added since the run was stored take their defaults."""
        return parse_job(self.job, FILE)

    def inputs_up_to(self, name: str, stages: Sequence[Stage[Any]]) -> dict[str, str]:
        earlier = stages[: [stage.name for stage in stages].index(name) + 1]
        reads = [*_MODEL_KEYS, *(read for stage in earlier for read in stage.reads)]
        return {key: digest for key, digest in self.inputs.items() if _is_read(key, reads)}

    def changes(self, job: Job, inputs: Mapping[str, str], stage: Stage[Any]) -> list[str]:
        """Describe what differs from the stored run among the keys that a stage reads."""
        reads = (*_SHARED_KEYS, *stage.reads, *(_MODEL_KEYS if stage.uses_model else ()))

        if self.stages.get(stage.name, StageRecord()).state != "done":
            # A judge's replies are stored under its settings, and the model's need no judge.
            reads = tuple(read for read in reads if read.rpartition(".")[2] != "judge")

        def matters(key: str) -> bool:
            is_free = key in stage.ignores or any(f".{key}".endswith(f".{x}") for x in _FREE_KEYS)
            return _is_read(key, reads) and not is_free

        dumps = (by_name(each.model_dump(mode="json")) for each in (self.stored_job(), job))
        old, new = (dict(_flat(values)) for values in dumps)
        # A file counts by its content, so it may move.
        adapters = (key for key in inputs if key.endswith(".lora.adapter"))
        hashed = self.inputs.keys() & inputs.keys() & {*_BY_CONTENT, *stage.by_content, *adapters}
        changed = [
            f"{key} was {excerpt(old.get(key))}, and is now {excerpt(new.get(key))}"
            for key in old | new
            if matters(key) and key not in hashed and old.get(key) != new.get(key)
        ]
        is_first_release = "ignore_columns" not in json.dumps(self.job.get("data"))
        return changed + [
            f"the content of {key} has changed"
            + _READ_ANEW * (is_first_release and key.startswith("data."))
            if re.fullmatch("[0-9a-f ]*", inputs[key])
            else f"the {key} was {self.inputs[key]}, and is now {inputs[key]}"
            for key in inputs
            if matters(key) and self.inputs.get(key, inputs[key]) != inputs[key]
        ]


def _is_read(key: str, reads: Sequence[str]) -> bool:
    """An imported module's key is that of the code, and then the module's name in brackets."""
    return any(f"{key.partition(' (')[0]}.".startswith(f"{read}.") for read in reads)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _compared(key, value)


def _compared(key: str, value: Any) -> Any:
    """Code counts by its content, so it may move. A list may hold endpoints, as rewards do."""
    if isinstance(value, list):
        return [_compared(key, item) for item in value]
    if isinstance(value, dict):
        return {k: _compared(k, item) for k, item in value.items() if k not in _FREE_KEYS}
    is_code = key in _CODE_KEYS and isinstance(value, str)
    return value.rpartition("/")[2] if is_code else value
