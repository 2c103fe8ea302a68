"""The task: pass through two rooms, each of which has one right door that only the reward reveals.

The prompt names the first room, and the result of the first call the second.
"""

import asyncio
import math
import random
from dataclasses import dataclass
from itertools import cycle, islice, product
from statistics import NormalDist
from typing import Any

from refine_core.data.records import Conversation, Message, Problem
from refine_core.generation.tool_calls import call_of

_FIRST_ROOMS, _SECOND_ROOMS = "ABCD", "KMQT"
_MARKS = ("0123", "4567", "89ab", "cdef", "ghij", "klmn", "opqr", "stuv")
_DOORS = {
    room: [room + mark for mark in marks]
    for room, marks in zip(_FIRST_ROOMS + _SECOND_ROOMS, _MARKS, strict=True)
}
"""The first of a room's is the right one. With shared marks, a tiny model learns too slowly."""
_ROUTES = [*map("".join, product(_FIRST_ROOMS, _SECOND_ROOMS))]
_HELD_OUT_ROUTES = ["AM", "BQ", "CT", "DK"]
_TRAINING_ROUTES = [route for route in _ROUTES if route not in _HELD_OUT_ROUTES]
_OUTSIDE = "out"


@dataclass(frozen=True)
class Task:
    delay_median: float = 0.1
    """In seconds, of one call. The delays are log-normal."""
    delay_sigma: float = 1.0
    max_staleness: int = 4
    sft_steps: int = 400
    steps: int = 40
    learning_rate: float = 2e-4
    temperature: float = 0.5
    prompts: int = 4
    samples: int = 8
    held_out: int = 512
    """Episodes, on routes that no training has."""

    @property
    def delay_p99(self) -> float:
        return self.delay_median * math.exp(self.delay_sigma * NormalDist().inv_cdf(0.99))

    def training_problems(self) -> list[Problem]:
        delays = {"delay_median": self.delay_median, "delay_sigma": self.delay_sigma}
        return [_problem(number, route, delays) for number, route in enumerate(_TRAINING_ROUTES)]

    def held_out_problems(self) -> list[Problem]:
        """Their calls have no delay."""
        routes = islice(cycle(_HELD_OUT_ROUTES), self.held_out)
        return [_problem(number, route, {}) for number, route in enumerate(routes)]


def _sign(room: str) -> str:
    """A short SFT does not teach a tiny model to find a single letter."""
    return room * 16


def _problem(number: int, route: str, delays: dict[str, float]) -> Problem:
    return Problem(number, _sign(route[0]), None, columns={"route": route, **delays})


def demonstrations() -> list[Conversation]:
    """Each training route through all of its doors, so that they tell nothing of the right ones."""
    found = []
    walks = [(x, doors) for x in _TRAINING_ROUTES for doors in product(_DOORS[x[0]], _DOORS[x[1]])]
    for number, (route, doors) in enumerate(walks):
        turns: list[Message] = [{"role": "user", "content": _sign(route[0])}]
        for door, result in zip(doors, (_sign(route[1]), _OUTSIDE), strict=True):
            call = call_of("go", {"door": door})
            turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
            turns.append({"role": "tool", "name": "go", "content": result})
        found.append(Conversation(number, (*turns, {"role": "assistant", "content": "ok"})))
    return found


class Rooms:
    """The environment. Its reward is the share of the rooms that were left by their right door."""

    def reset(self, route: str, delay_median: float = 0, delay_sigma: float = 0, **_: Any) -> None:
        self._route, self._median, self._sigma = route, delay_median, delay_sigma
        self._taken: list[str] = []

    async def go(self, door: str) -> str:
        """Leave a room.

        Args:
            door: Its name.
        """
        if self._median:
            # The trainer seeds `random` before each call.
            await asyncio.sleep(self._median * random.lognormvariate(0, self._sigma))
        self._taken.append(door)
        return _sign(self._route[1]) if len(self._taken) == 1 else _OUTSIDE

    def get_reward(self) -> float:
        pairs = zip(self._route, self._taken, strict=False)
        return sum(door == _DOORS[room][0] for room, door in pairs) / len(self._route)
