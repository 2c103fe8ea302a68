"""The callback that every trainer shares: logging, evaluation, checkpoints and stopping."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Protocol

from transformers import TrainerCallback

from refine_core.errors import RefineError, StoppedError
from refine_core.telemetry import meter
from refine_core.telemetry.progress import Progress, say
from refine_core.training import gauges, zero
from refine_core.training.checkpoints.restoring import restore
from refine_core.training.checkpoints.saving import Saver
from refine_core.training.checkpoints.store import CheckpointStore
from refine_core.training.history import Evaluation, History, lines_in, merged
from refine_core.training.overrides import save_trainer
from refine_core.training.reward_watch import RewardWatch
from refine_core.training.setup import Setup
from refine_core.training.trackers import Trackers


class Stateful(Protocol):
    """State that a checkpoint holds beside the trainer's own. All ranks call both methods."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Course:
    stride: int = 1
    """Checkpoints fall only on multiples of this many steps."""
    ends: Sequence[int] = ()
    """If a step can have several updates, their count at the end of each."""
    checks: Collection[int] = ()
    """Steps that are evaluated whatever `eval_steps` is."""
    kept: Sequence[Stateful] = ()
    rewards: RewardWatch | None = None


class Monitor(TrainerCallback):
    """`evaluate` runs on all ranks, and must not use torch's global random state."""

    def __init__(
        self,
        setup: Setup,
        trainer: Any,
        evaluate: Callable[[], Evaluation] | None,
        course: Course,
    ) -> None:
        context, self._rank_group, self._settings = setup.context, setup.rank_group, setup.settings
        self._stage, self._trainer, self._evaluate = context.stage, trainer, evaluate
        self._ends = course.ends or range(1, trainer.args.max_steps + 1)
        self._course, self._steps, stride = course, len(self._ends), course.stride
        self._updates: list[dict[str, Any]] = []
        saving, layout = context.job.checkpoint, setup.zero.layout if setup.zero else None
        self._save_every = math.ceil(saving.every_steps / stride) * stride
        self._checkpoints = CheckpointStore(context.workspace, self._stage)
        self._saved = restore(self._checkpoints, self._rank_group, saving.keep, layout)
        self.resume_from = self._checkpoints.path(self._saved) if self._saved else None
        if self.resume_from:
            say(f"{self._stage}: resuming after step {self._saved}")
            for kept in course.kept:
                kept.load(self.resume_from)
            if course.rewards:
                course.rewards.resume(lines_in(self.resume_from))
        self.saver = Saver(self._checkpoints, self._rank_group, saving, setup.drafts, layout)
        self.history = History(context.folder, self.resume_from, context.ranks.leads)
        self.trackers = Trackers(context, trainer)
        self.progress = Progress(f"{self._stage} steps", self._steps, self._saved)
        meter.record("step", self._saved)
        meter.record("nonfinite_loss", 0)
        meter.record("checkpoint_step", self._saved)
        meter.record("checkpoint_timestamp_seconds", time.time())

    @property
    def step(self) -> int:
        """The steps that are done. The trainer itself counts updates."""
        return bisect_right(self._ends, self._trainer.state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Between two steps. The export follows the last one, so that needs no checkpoint."""
        if self._updates:
            return
        self._log_if_due(step := self.step)  # A stop may have cut this step's evaluation short.
        if step % self._course.stride == 0:
            self._rank_group.together(self._rank_group.raise_if_stopping)
        if step % self._save_every == 0 and step > self._saved:
            with meter.phase("checkpoint"):
                self._saved = step if self.saver.save(step, self._write) else self._saved

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        values, step = dict(kwargs["logs"]), bisect_right(self._ends, state.global_step - 1) + 1
        state.log_history.clear()
        if "loss" not in values:
            return
        # DeepSpeed gives -1 for a norm that is not finite.
        norm = values.get("grad_norm", 0)
        if not math.isfinite(values["loss"] + norm) or norm < 0 or zero.skipped_step(self._trainer):
            meter.record("nonfinite_loss", 1)
            self.saver.settle()
            raise RefineError(
                f"{self._stage}: the loss or its gradient at step {step} is not a number. "
                f"Lower {self._stage}.learning_rate, or set precision to fp32"
                + (f", and give --redo {self._stage}. " if self._saved else ".")
                + (f"The checkpoint of step {self._saved} is intact." if self._saved else "")
            )
        # TRL's counts restart on a resume, and its epochs are those of our unrolled order.
        self._updates.append({k: v for k, v in values.items() if k not in ("epoch", "num_tokens")})
        if self.step < step:
            return
        values, self._updates = merged(self._updates), []
        self.history.unlogged.append(values)
        meter.record("step", step)
        gauges.export(values, "train")
        shown = "reward" if values.get("reward") is not None else "loss"
        self.progress.advance(1, f"{shown} {values[shown]:.3f}")
        self._log_if_due(step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._log_if_due(self.step)
        if self._course.rewards:
            self._course.rewards.finish()

    def stop(self) -> NoReturn:
        """Save a run whose ranks were all interrupted, none of them within a step's gradient."""
        step = self.step
        if step % self._course.stride == 0 and step > self._saved:
            self.saver.save_last(step, self._write)
            self._saved = step
        failure = self.saver.settle()
        self._rank_group.close()
        if failure:
            raise failure
        if self._saved:
            say(f"{self._stage}: stopped with step {self._saved} saved")
        raise StoppedError

    def _log_if_due(self, step: int) -> None:
        evaluates = step % self._settings.eval_steps == 0 or step == self._steps
        evaluates |= step in self._course.checks
        if not self.history.unlogged or not (evaluates or step % self._settings.logging_steps == 0):
            return
        evaluation = None
        if self._evaluate and evaluates:
            self._trainer.model.eval()
            with meter.phase("evaluate"):
                evaluation = self._evaluate()
            gauges.export(evaluation.metrics, "eval")
            self._trainer.model.train()
        self.history.log(step, evaluation)
        self.trackers.log(step, self.history.last)

    def _write(self, folder: Path) -> None:
        save_trainer(self._trainer, folder)
        self.history.save(folder)
        for kept in self._course.kept:
            kept.save(folder)
