"""Which prompts each of GRPO's batches samples.

Skipping those that keep tying is GRESO (Zheng et al., arXiv 2506.02177), with a chance of our own.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from refine_core.config.training import Grpo
from refine_core.data.records import Problem
from refine_core.training.sources.base import DataOrder

_STATE = "prompts.json"
_LEAST_RETRY_CHANCE = 0.05


def retry_chance(ties: int) -> float:
    """Of a prompt whose last groups all tied. It is never 0, since the policy moves on."""
    return max(_LEAST_RETRY_CHANCE, 0.5**ties)


class _Round(NamedTuple):
    rows: list[int]
    skipped: int


class PromptSchedule:
    """Reads the data's order once. A choice stands until its batch is finished, and is saved, so
    a batch that a stop cut short gets the same prompts again and a finished one never does."""

    def __init__(self, problems: Sequence[Problem], how: Grpo, seed: int) -> None:
        self._problems, self._how, self._seed = problems, how, seed
        self._order = DataOrder(range(len(problems)), seed)
        self._position: int | None = None
        self._chosen: dict[int, list[_Round]] = {}
        self._ties: dict[int, int] = {}
        """By row, how many of its last groups have tied, if any."""

    def of_batch(self, batch: int, refill: int = 0, count: int | None = None) -> list[Problem]:
        """Those of its first round, or of a `refill`. Each is there once for each completion."""
        size, rounds = self._how.prompts_per_batch, self._chosen.setdefault(batch, [])
        if refill == len(rounds):
            # Format 1 stores none: there, each batch read just its own prompts.
            start = batch * size if self._position is None else self._position
            rounds.append(chosen := self._choose(start, count or size))
            self._position = start + len(chosen.rows) + chosen.skipped
        rows = rounds[refill].rows
        return [self._problems[row] for row in rows for _ in range(self._how.num_generations)]

    def finish(self, batch: int, tied: Sequence[bool | None]) -> int:
        """Note which of its groups tied, with None for an unscored one. Return how many prompts
        it skipped."""
        rounds = self._chosen.pop(batch)
        rows = (row for own in rounds for row in own.rows)
        # On a GPU, a batch may need fewer rounds after a resume than it had begun.
        for row, is_tied in zip(rows, tied if self._how.skip_tied_prompts else (), strict=False):
            if is_tied:
                self._ties[row] = self._ties.get(row, 0) + 1
            elif is_tied is not None:
                self._ties.pop(row, None)
        return sum(own.skipped for own in rounds)

    def save(self, folder: Path) -> None:
        state = {"position": self._position, "chosen": self._chosen, "ties": self._ties}
        (folder / _STATE).write_text(json.dumps(state))

    def load(self, folder: Path) -> None:
        if (folder / _STATE).exists():
            state = json.loads((folder / _STATE).read_bytes())
            self._position = state["position"]
            self._chosen = {int(n): [_Round(*x) for x in own] for n, own in state["chosen"].items()}
            self._ties = {int(row): count for row, count in state["ties"].items()}

    def _choose(self, start: int, count: int) -> _Round:
        rows, position, rng = list[int](), start, random.Random(f"{self._seed}/skip/{start}")
        while len(rows) < count:
            [row] = self._order.read(position, 1)
            position += 1
            if rng.random() < retry_chance(self._ties.get(row, 0)):
                rows.append(row)
        return _Round(rows, position - start - count)
