"""The callback that every trainer shares: logging, evaluation, progress and checkpoints."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from refine_core.errors import RefineError
from refine_core.stages import Context
from refine_core.telemetry.progress import Progress, say
from refine_core.telemetry.steplog import StepLog
from refine_core.training.checkpoints import Checkpoints
from refine_core.training.settings import Training


@dataclass(frozen=True)
class Evaluation:
    metrics: Mapping[str, float | None]
    samples: list[dict[str, Any]]


class Monitor(TrainerCallback):
    """`evaluate` must not use torch's global random state, so that it leaves training as it is.

    Checkpoints fall only on multiples of `stride` steps.
    """

    def __init__(
        self,
        context: Context[Any],
        settings: Training,
        steps: int,
        evaluate: Callable[[], Evaluation] | None,
        stride: int = 1,
    ) -> None:
        self._stage, self._settings, self._evaluate = context.stage, settings, evaluate
        self._steps = steps
        self._save_every = math.ceil(context.job.checkpoint.every_steps / stride) * stride
        self.checkpoints = Checkpoints(context.folder / "checkpoints", context.job.checkpoint.keep)
        self.resume_step = self.checkpoints.resume_step()
        if self.resume_step:
            say(f"{self._stage}: resuming after step {self.resume_step}")
        self._metrics = StepLog(context.folder / "metrics.jsonl", self.resume_step)
        self._samples = StepLog(context.folder / "samples.jsonl", self.resume_step)
        self.progress = Progress(f"{self._stage} steps", steps, self.resume_step)
        self.last: dict[str, Any] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        # The export follows the last step at once, so a checkpoint there would be waste.
        control.should_save = step % self._save_every == 0 and step < self._steps
        # A checkpoint does not hold the running averages, so they are logged before it.
        control.should_log |= control.should_save or self._is_evaluated(step)
        self.progress.advance()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        values, step = dict(kwargs["logs"]), state.global_step
        if "loss" not in values:
            return
        if not math.isfinite(values["loss"] + values.get("grad_norm", 0)):
            raise RefineError(
                f"{self._stage}: the loss or its gradient at step {step} is not a number. "
                f"Lower {self._stage}.learning_rate, or set precision to fp32."
            )
        # TRL's counts restart on a resume, and its epochs are those of our unrolled order.
        values = {k: v for k, v in values.items() if k not in ("epoch", "num_tokens")}
        if self._evaluate and self._is_evaluated(step):
            model = kwargs["model"].eval()
            evaluation = self._evaluate()
            model.train()
            values |= {f"eval_{name}": value for name, value in evaluation.metrics.items()}
            for sample in evaluation.samples:
                self._samples.write(step, sample)
        self._metrics.write(step, values)
        self.last = values
        shown = "reward" if values.get("reward") is not None else "loss"
        self.progress.advance(0, f"{shown} {values[shown]:.3f}")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        written = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        self.checkpoints.commit(written, state.global_step)

    def _is_evaluated(self, step: int) -> bool:
        return step % self._settings.eval_steps == 0 or step == self._steps
