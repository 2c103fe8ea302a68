"""Calling a scorer in parts, so that the watchdog can tell a slow one from one that hangs."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from refine_core.config.environment import STALL, seconds
from refine_core.user_code.functions import UserFunction

_LEAST_ROWS = 64
_MOST_GROWTH = 8
_SHARE_OF_THE_LIMIT = 0.1
_sizes: dict[str, float] = {}
"""By scorer. They grow, since one may work on its rows side by side, or be slow to start."""


def call_in_parts(
    function: UserFunction, arguments: Mapping[str, Sequence[Any]]
) -> list[float | None]:
    """A prompt's completions stay together, since a scorer may take their majority for a gold."""
    by_prompt: dict[str, list[int]] = {}
    for row, prompt in enumerate(arguments["prompts"]):
        by_prompt.setdefault(repr(prompt), []).append(row)
    left, values = [*reversed(by_prompt.values())], dict[int, float | None]()
    while left:
        rows, size = list[int](), _sizes.get(function.spec, _LEAST_ROWS)
        while left and len(rows) < size:
            rows += left.pop()
        rows.sort()
        started = time.monotonic()
        part = {name: [column[row] for row in rows] for name, column in arguments.items()}
        values.update(zip(rows, function(part), strict=True))
        growth = _SHARE_OF_THE_LIMIT * seconds(STALL) / max(time.monotonic() - started, 1e-9)
        if growth < 1 or len(rows) >= size:
            _sizes[function.spec] = max(_LEAST_ROWS, len(rows) * min(growth, _MOST_GROWTH))
    return [values[row] for row in sorted(values)]
