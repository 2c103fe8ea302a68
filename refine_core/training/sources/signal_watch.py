"""Ending a training in which the rewards never prefer one completion to another."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from refine_core.config.training import Grpo, Online
from refine_core.errors import InputError
from refine_core.rollouts.trajectory import Trajectory
from refine_core.training.sources.base import chunks
from refine_core.training.sources.groups import has_loss, signals

logger = logging.getLogger(__name__)

_STATE = "signal.json"
# After 512 misses, a rare success is rarer than 0.6%, at 95% confidence.
_PATIENCE_BATCHES, _PATIENCE_COMPLETIONS = 20, 512
_VERDICTS = ("accuracy", "correctness")


@dataclass
class _Tally:
    """Of the batches before the first signal."""

    has_signal: bool = False
    batches: int = 0
    completions: int = 0
    cut_off: int = 0
    with_loss: int = 0
    compared: int = 0
    """The groups with two scored completions. PPO's group is its batch."""
    copied: int = 0
    """Those among them in which all were the same text."""
    untied: int = 0
    """Those among them in which the rewards differed."""
    rewards: list[float] = field(default_factory=list)
    """The least and the greatest, or the only one."""
    verdicts: list[float] = field(default_factory=list)


class SignalWatch:
    """All ranks call each method with the same values, and so all raise alike."""

    def __init__(self, stage: str, how: Online) -> None:
        self._stage, self._how = stage, how
        self._tally = _Tally()

    def note_signal(self) -> None:
        """For a stage that also learns from something other than its rewards."""
        self._tally.has_signal = True

    def observe(self, sampled: Sequence[Trajectory]) -> None:
        """Call it once nothing can interrupt the step, which would then count twice."""
        tally, how = self._tally, self._how
        if tally.has_signal:
            return
        self._count(sampled)
        if isinstance(how, Grpo):
            tally.has_signal = any(signals(sampled, how))
        else:  # Only the critic can compare completions that are each alone in a step.
            tally.has_signal = bool(tally.untied) if tally.compared else len(tally.rewards) > 1
        if tally.batches >= _PATIENCE_BATCHES and tally.completions >= _PATIENCE_COMPLETIONS:
            self._require_signal()

    def finish(self) -> None:
        self._require_signal()
        if not self._tally.has_signal:
            logger.warning(self._message())

    def _require_signal(self) -> None:
        if self._how.require_signal and not self._tally.has_signal:
            raise InputError(f"{self._message()} No model is exported.")

    def _message(self) -> str:
        return (
            f"{self._stage}: no step had a signal to learn from, in "
            f"{self._tally.completions:,} completions. {self._cause()}"
        )

    def save(self, folder: Path) -> None:
        (folder / _STATE).write_text(json.dumps(asdict(self._tally)))

    def load(self, folder: Path) -> None:
        """The steps of a checkpoint that does not say may have had a signal."""
        path = folder / _STATE
        self._tally = _Tally(**json.loads(path.read_bytes())) if path.exists() else _Tally(True)

    def _count(self, sampled: Sequence[Trajectory]) -> None:
        tally, how = self._tally, self._how
        tally.batches += 1
        tally.completions += len(sampled)
        tally.cut_off += sum(each.is_truncated for each in sampled)
        tally.with_loss += sum(not isinstance(how, Grpo) or has_loss(t, how) for t in sampled)
        for group in chunks(
            sampled, how.num_generations if isinstance(how, Grpo) else len(sampled)
        ):
            if len(scored := [each for each in group if each.reward is not None]) > 1:
                tally.compared += 1
                tally.copied += len({tuple(each.completion_ids) for each in scored}) == 1
                tally.untied += len({each.reward for each in scored}) > 1
        tally.rewards = _extremes([*tally.rewards, *(each.reward for each in sampled)])
        verdicts = (each.rewards.get(name) for each in sampled for name in _VERDICTS)
        tally.verdicts = _extremes([*tally.verdicts, *verdicts])

    def _cause(self) -> str:
        """With its fix."""
        tally, key = self._tally, self._stage
        longer = f"Raise {key}.max_completion_length, now {self._how.max_completion_length}"
        cut_off = f"{tally.cut_off / tally.completions:.0%} were cut off"
        if not tally.with_loss or (tally.untied and tally.copied < tally.compared):
            return (
                f"Those that could have taught were masked, as {cut_off}. {longer}, or turn off "
                f"{key}.mask_truncated_completions."
            )
        if not tally.compared and isinstance(self._how, Grpo):
            return (
                "No prompt had two completions with a score. Make the rewards score more of them."
            )
        if tally.verdicts == [1]:
            return "Every answer was right. Train on harder problems."
        if tally.compared and tally.copied == tally.compared:
            return (
                "The completions that were compared were all identical. "
                f"Raise {key}.temperature, now {self._how.temperature:g}."
            )
        if tally.verdicts == [0]:
            if 2 * tally.cut_off >= tally.completions:
                return f"Every answer was wrong, and {cut_off}. {longer}, or run SFT first."
            return (
                "Every answer was wrong. Check the golds and the `scorer`, train on easier "
                "problems, or run SFT first."
            )
        if len(tally.rewards) == 1:
            return (
                f"The reward was always {tally.rewards[0]:g}. Use rewards that tell a better "
                "completion from a worse one, and check their weights."
            )
        if isinstance(self._how, Grpo):
            return (
                "The reward differed between prompts, but never between the completions of one. "
                f"Check that it reads them, or raise {key}.temperature or {key}.num_generations."
            )
        return (
            "The reward differed between steps, but never between the completions of one. "
            f"Check that it reads them, or raise {key}.batch_size."
        )


def _extremes(values: Sequence[float | None]) -> list[float]:
    known = [value for value in values if value is not None]
    return sorted({min(known), max(known)}) if known else []
