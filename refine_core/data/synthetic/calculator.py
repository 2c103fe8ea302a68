"""Seeded word problems with numbers that need a calculator, and conversations that use one."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from refine_core.data.synthetic.arithmetic import HOLDERS, NAMES, THINGS, Split

# Each story has its calculation. Only the first four are demonstrated.
_STORIES = [
    ("{n} has {a} {t} and finds {b} more. How many {t} has {n} now?", "{a} + {b}"),
    ("{n} has {a} {t} and loses {b}. How many {t} are left?", "{a} - {b}"),
    ("{n} fills {b} {h} with {c} {t} each. How many {t} is that?", "{b} * {c}"),
    ("{n} shares {p} {t} among {b} {h}. How many {t} go into each?", "{p} / {b}"),
    ("{n} has {b} {t} and wants {a}. How many more {t} does {n} need?", "{a} - {b}"),
    ("{n} has {a} {t} and {c} {h}, and sells {b} {t}. How many {t} are left?", "{a} - {b}"),
    ("{n} gave away {b} {t} and has {a} left. How many {t} had {n} at first?", "{a} + {b}"),
    ("{n} packs {p} {t} into {h} of {c}. How many {h} does {n} fill?", "{p} / {c}"),
    ("{n} sells {c} {t} a day for {b} days. How many {t} does {n} sell?", "{b} * {c}"),
    ("{n} has {a} {t}, buys {b} and loses {c}. How many {t} are left?", "{a} + {b} - {c}"),
]
_DEMONSTRATED = 4
# One pair of numbers in this many belongs to the evaluation split.
_EVAL_EVERY = 4


def problems(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    return [row for row, _ in islice(_rows(split, seed, len(_STORIES)), count)]


def demonstrations(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    """The simplest stories, each solved by one call of `calculator(expression)`."""

    def conversation(row: dict[str, Any], expression: str) -> dict[str, Any]:
        call = {"name": "calculator", "arguments": {"expression": expression}}
        messages = [
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
            {"role": "tool", "content": row["gold"]},
            {"role": "assistant", "content": f"The answer is {row['gold']}."},
        ]
        return {"id": row["id"], "messages": messages, "gold": row["gold"]}

    return [conversation(*each) for each in islice(_rows(split, seed, _DEMONSTRATED), count)]


def _rows(split: Split, seed: int, stories: int) -> Iterator[tuple[dict[str, Any], str]]:
    """No evaluation problem has the numbers of a training problem, whatever its story or seed."""
    rng, seen = random.Random(f"{split}:{seed}:{stories}"), set[str]()
    while True:
        story, calculation = _STORIES[kind := len(seen) % stories]
        a, b, c = rng.randint(1000, 9999), rng.randint(101, 999), rng.randint(12, 99)
        operands = f"{a} {b}" if "{a}" in calculation else f"{b} {c}"
        if (zlib.crc32(operands.encode()) % _EVAL_EVERY == 0) != (split == "eval"):
            continue
        numbers = {"a": a, "b": b, "c": c, "p": b * c}
        words = {"n": rng.choice(NAMES), "t": rng.choice(THINGS), "h": rng.choice(HOLDERS)}
        if (question := story.format(**numbers, **words)) in seen:
            continue
        seen.add(question)
        gold = result_of(expression := calculation.format(**numbers))
        row = {"id": f"{split}-{len(seen)}", "question": question, "gold": gold}
        yield row | {"level": kind + 1}, expression


def result_of(expression: str) -> str:
    """Of whole numbers and operators with spaces between them, from left to right."""
    first, *rest = expression.split()
    total = int(first)
    for operator, number in zip(rest[::2], map(int, rest[1::2]), strict=True):
        total = {"+": total + number, "-": total - number, "*": total * number}.get(
            operator, total // number
        )
    return str(total)
