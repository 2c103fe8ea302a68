"""Built-in pairs: an easy word problem's solution, and a copy of it with one flaw."""

import random
from typing import Any

from refine_core.data.synthetic.arithmetic import (
    Split,
    result_of,
    solution_of,
    split_of,
    word_problems,
)

FLAWS = ("operation", "number", "result")
# Beyond these levels a small model cannot tell a right result from a wrong one.
_LEVELS = 4
_OFFSETS = (-10, -3, -2, -1, 1, 2, 3, 10)


def pair_problems(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(f"pairs:{split}:{seed}"), word_problems(split, count, seed, _LEVELS)
    for row in rows:
        row["chosen"] = row.pop("solution")
        _, _, a, operator, b, *_ = row["chosen"].split()
        row["flaw"], row["rejected"] = _flawed(int(a), operator, int(b), rng)
    return rows


def _flawed(a: int, operator: str, b: int, rng: random.Random) -> tuple[str, str]:
    """A flawed training solution never shows a calculation of the evaluation split."""
    right, may_show = result_of(a, operator, b), {"eval": {"eval", "train"}, "train": {"train"}}
    while True:
        flaw, offset = rng.choice(FLAWS), rng.choice(_OFFSETS)
        x, sign, y = a, operator, b
        if flaw == "operation":
            sign = "×" if operator == "+" else "+"
        elif flaw == "number":
            x, y = rng.choice([(a + offset, b), (a, b + offset)])
        result = result_of(x, sign, y) + offset * (flaw == "result")
        is_safe = split_of(x, sign, y) in may_show[split_of(a, operator, b)]
        if is_safe and result != right and min(x, y, result) > 0:
            return flaw, solution_of(x, sign, y, result)
