"""The job's `deepspeed` key as a DeepSpeed configuration. Nothing here imports torch."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from refine_core.data.formats.readers import read_text
from refine_core.errors import InputError, excerpt, suggest

PRESETS = tuple(f"zero{stage}{offload}" for stage in "123" for offload in ("", "_offload"))
_FROM_THE_JOB = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "batch_size",
    "gradient_clipping": "max_grad_norm",
}
# These would change which files make a checkpoint, or what a rank is.
_REFUSED = ("checkpoint", "elasticity", "tensor_parallel", "pipeline", "sequence_parallel_size")


@dataclass(frozen=True)
class Zero:
    config: dict[str, Any]

    @classmethod
    def load(cls, choice: str) -> Self:
        own = _preset(choice) if choice in PRESETS else _from_file(choice)
        # torch's own AdamW needs no compiler, and gives the results of a run without DeepSpeed.
        defaults = {"bf16": {"enabled": "auto"}, "zero_force_ds_cpu_optimizer": False}
        return cls(defaults | dict.fromkeys(_FROM_THE_JOB, "auto") | own)

    @property
    def stage(self) -> int:
        return int(self.config["zero_optimization"]["stage"])

    @property
    def layout(self) -> str:
        """All that a checkpoint must agree with, in the words of the job file."""
        offload = self.config["zero_optimization"].get("offload_optimizer") or {}
        name = f"zero{self.stage}{'' if offload.get('device', 'none') == 'none' else '_offload'}"
        return f"{name} and {self.own_training}" if self.own_training else name

    @property
    def own_training(self) -> str:
        """The settings that change the result, if there are any."""
        own = {key: self.config[key] for key in ("optimizer", "scheduler") if key in self.config}
        return json.dumps(own, sort_keys=True) if own else ""


def _preset(name: str) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": int(name[len("zero")]), "reduce_bucket_size": "auto"}
    if zero["stage"] == 3:
        zero |= {
            "stage3_prefetch_bucket_size": "auto",
            "stage3_param_persistence_threshold": "auto",
        }
    if name.endswith("_offload"):
        parts = ("offload_optimizer", "offload_param")[: 1 + (zero["stage"] == 3)]
        zero |= {part: {"device": "cpu"} for part in parts}
    return {"zero_optimization": zero}


def _from_file(location: str) -> dict[str, Any]:
    if not re.search(r"[./]", location):
        raise InputError(
            f"deepspeed: there is no preset {location!r}. {suggest(location, PRESETS)} "
            "For your own settings, name a JSON file."
        )
    try:
        config = json.loads(read_text(location))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{location}, line {error.lineno}: not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise InputError(f"{location} is nested too deeply to be DeepSpeed's settings.") from None
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (1, 2, 3):
        raise InputError(f"{location}: set zero_optimization.stage to 1, 2 or 3.")
    for key in ("bf16", "fp16", "optimizer", "scheduler", "offload_optimizer", "offload_param"):
        section = (zero if key.startswith("offload") else config).get(key, {})
        if not isinstance(section, dict):
            raise InputError(f"{location}: {key} is {excerpt(section)}. Make it an object.")
    for key, setting in _FROM_THE_JOB.items():
        if config.get(key, "auto") != "auto":
            raise InputError(
                f'{location}: {key} follows from each stage\'s {setting}. Set it to "auto".'
            )
    refused = [key for key in _REFUSED if config.get(key)]
    refused += ["elastic_checkpoint"] if zero.get("elastic_checkpoint") else []
    if refused:
        raise InputError(f"{location}: a run with {refused[0]} could not be resumed. Remove it.")
    if config.get("fp16", {}).get("enabled") is True:
        raise InputError(f"{location}: fp16 is not supported. Remove it, and use `precision`.")
    return dict(config)
