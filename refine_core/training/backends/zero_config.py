"""The job's `deepspeed` key as a DeepSpeed configuration. Nothing here imports torch."""

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from refine_core.config.training import Training
from refine_core.data.formats.readers import read_text
from refine_core.errors import InputError, excerpt, suggest

if TYPE_CHECKING:
    from refine_core.training.backends.base import Schedule

PRESETS = tuple(f"zero{stage}{offload}" for stage in "123" for offload in ("", "_offload"))
ROUND_ROBIN = "round_robin_gradients"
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

    def for_inference(self) -> Self:
        config = {k: v for k, v in self.config.items() if k not in ("optimizer", "scheduler")}
        zero = {k: v for k, v in config["zero_optimization"].items() if k != "offload_optimizer"}
        return type(self)(config | {"zero_optimization": zero})

    def resolved(
        self, how: Training, schedule: "Schedule", ranks: int, bf16: bool, width: int | None
    ) -> dict[str, Any]:
        """The config with each "auto" filled in as transformers' Trainer does it.

        `width` is the model's hidden size. Raises ValueError if the file contradicts the job.
        """
        micro_batch = how.micro_batch(ranks, "the stage")
        required = {
            "train_batch_size": how.update_size,
            "train_micro_batch_size_per_gpu": micro_batch,
            "gradient_accumulation_steps": how.update_size // (ranks * micro_batch),
            "gradient_clipping": how.max_grad_norm,
            "bf16.enabled": bf16,
            "fp16.enabled": False,
            "optimizer.params.lr": how.learning_rate,
            "optimizer.params.betas": [0.9, 0.999],
            "optimizer.params.eps": 1e-8,
            "optimizer.params.weight_decay": how.weight_decay,
            "scheduler.params.warmup_max_lr": how.learning_rate,
            "scheduler.params.warmup_num_steps": max(1, schedule.warmup),  # DeepSpeed refuses 0.
            "scheduler.params.total_num_steps": schedule.updates,
        }
        values = required | {
            "scheduler.params.warmup_min_lr": 0,
            "zero_optimization.stage3_gather_16bit_weights_on_model_save": False,
        }
        if width:
            values["zero_optimization.reduce_bucket_size"] = width * width
            values["zero_optimization.stage3_prefetch_bucket_size"] = int(0.9 * width * width)
            values["zero_optimization.stage3_param_persistence_threshold"] = 10 * width

        def fill(path: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {key: fill(f"{path}.{key}".lstrip("."), own) for key, own in value.items()}
            if value == "auto" and path not in values:
                raise ValueError(f'{path} cannot be "auto". Give it a value in a JSON file.')
            if value not in ("auto", None, required.get(path, value)):
                raise ValueError(
                    f'{path}={value} vs {required[path]} in the job. Set it to "auto".'
                )
            return values[path] if value == "auto" else value

        # With that key, DeepSpeed would print its own progress.
        config = fill("", {k: v for k, v in self.config.items() if k != "steps_per_print"})
        # This one changes no result, but DeepSpeed then looks for the masters in the wrong places.
        config["zero_optimization"].pop(ROUND_ROBIN, None)
        return dict(config)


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
