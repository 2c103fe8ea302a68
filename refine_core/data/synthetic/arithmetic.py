"""Seeded arithmetic word problems, from easy to beyond a small model.

There are only sums and products, since SmolLM2-135M fails most subtractions at any level.
"""

import random
import zlib
from typing import Any, Literal

Split = Literal["train", "eval"]
Range = tuple[int, int]

# For each level: the range of the terms of a sum, then of the two factors of a product.
LEVELS: dict[int, tuple[Range, Range, Range]] = {
    1: ((2, 14), (2, 9), (2, 5)),
    2: ((5, 30), (6, 12), (2, 9)),
    3: ((10, 50), (10, 20), (2, 6)),
    4: ((20, 99), (12, 40), (2, 9)),
    5: ((60, 300), (30, 99), (3, 9)),
    6: ((300, 2_000), (100, 400), (3, 9)),
    7: ((2_000, 20_000), (23, 99), (23, 99)),
    8: ((20_000, 200_000), (200, 999), (23, 99)),
}
NAMES = ("Sam", "Ann", "Tom", "Eva", "Ben", "Kim", "Joe", "Amy", "Max", "Mary", "Dan", "Lucy")
THINGS = ("pens", "coins", "cards", "beads", "books", "seeds", "nails", "stamps", "shells", "eggs")
HOLDERS = ("boxes", "bags", "packs", "crates")
# One calculation in this many belongs to the evaluation split.
_EVAL_EVERY = 4
# The first level has few different problems, which bounds the size of a split.
MOST_PROBLEMS = 50_000


def word_problems(
    split: Split, count: int, seed: int, levels: int = len(LEVELS)
) -> list[dict[str, Any]]:
    """Return `count` different problems, with the first `levels` in turn.

    A calculation belongs to one split whatever its story or the seed, so no evaluation
    problem is a training problem with other names.
    """
    rng = random.Random(f"{split}:{seed}")
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < count:
        level = len(rows) % levels + 1
        question, a, operator, b = _draw(rng, level)
        if split_of(a, operator, b) != split or question in rows:
            continue
        gold = result_of(a, operator, b)
        rows[question] = {
            "id": f"{split}-{len(rows) + 1}",
            "question": question,
            "gold": str(gold),
            "solution": solution_of(a, operator, b, gold),
            "level": level,
        }
    return list(rows.values())


def choice_problems(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    """Those problems with four choices, and the calculation as their knowledge.

    The right choice is as likely as any other to be the smallest, or to come first.
    """
    rng, rows = random.Random(f"{split}:{seed}"), word_problems(split, count, seed)
    for row in rows:
        offsets = rng.sample(range(4), 4)
        right = rng.choice(offsets)
        row["choices"] = [str(int(row["gold"]) + offset - right) for offset in offsets]
        row["gold"], row["knowledge"] = offsets.index(right), row.pop("solution")
    return rows


def result_of(a: int, operator: str, b: int) -> int:
    return a + b if operator == "+" else a * b


def solution_of(a: int, operator: str, b: int, result: int) -> str:
    return f"Total = {a} {operator} {b} = {result}"


def split_of(a: int, operator: str, b: int) -> Split:
    key = f"{min(a, b)}{operator}{max(a, b)}"
    return "eval" if zlib.crc32(key.encode()) % _EVAL_EVERY == 0 else "train"


def _draw(rng: random.Random, level: int) -> tuple[str, int, str, int]:
    terms, large, small = LEVELS[level]
    operator, things = rng.choice("+×"), rng.choice(THINGS)
    if operator == "+":
        a, b = rng.randint(*terms), rng.randint(*terms)
        story = f"{a} {things} and {rng.choice(('gets', 'finds', 'buys'))} {b} more"
    else:
        a, b = rng.randint(*large), rng.randint(*small)
        story = f"{a} {rng.choice(HOLDERS)} of {b} {things}"
    return f"{rng.choice(NAMES)} has {story}. How many {things} in all?", a, operator, b
