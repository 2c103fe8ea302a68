"""Seeded lists of numbers, each with the question which is the largest or the smallest.

SmolLM2-135M answers these in one sentence, and often names the wrong number. So a few minutes of
RL have something to mend other than the form of the answer.
"""

import random
import zlib
from typing import Any

from refine_core.data.synthetic.arithmetic import Split

_NUMBERS, _LENGTH = range(10, 100), 4
_EXTREMES = {"largest": max, "smallest": min}
# One set of numbers in this many belongs to the evaluation split.
_EVAL_EVERY = 4


def extreme_problems(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    """Return `count` problems, no two of them on the same numbers.

    A set of numbers belongs to one split whatever its order, the question or the seed.
    """
    rng = random.Random(f"{split}:{seed}")
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < count:
        numbers, extreme = rng.sample(_NUMBERS, _LENGTH), rng.choice(list(_EXTREMES))
        key = str(sorted(numbers))
        is_eval = zlib.crc32(key.encode()) % _EVAL_EVERY == 0
        if is_eval != (split == "eval") or key in rows:
            continue
        gold = _EXTREMES[extreme](numbers)
        rows[key] = {
            "id": f"{split}-{len(rows) + 1}",
            "question": f"What is the {extreme} number in {numbers}? Answer in one short sentence.",
            "gold": str(gold),
            "solution": f"The {extreme} number is {gold}.",
            "extreme": extreme,
        }
    return list(rows.values())
