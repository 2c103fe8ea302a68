"""Seeded word problems of one or two steps, with their equations."""

import random
import zlib
from typing import Any

from refine_core.data.synthetic.arithmetic import HOLDERS, NAMES, THINGS, Split

_STORIES = {
    "{n} has {a} {t} and finds {b} more. How many {t} has {n} now?": "{a} + {b}",
    "{n} has {a} {t} and loses {b}. How many {t} are left?": "{a} - {b}",
    "{n} has {b} {t} and wants {a}. How many more {t} does {n} need?": "{a} - {b}",
    "{n} fills {b} {h} with {c} {t} each. How many {t} is that?": "{b} * {c}",
    "{n} shares {p} {t} among {b} {h}. How many {t} go into each?": "{p} / {b}",
    "{n} has {a} {t} and {c} {h}, and sells {b} {t}. How many {t} are left?": "{a} - {b}",
    "{n} has {a} {t}, buys {b} and loses {c}. How many {t} are left?": "{a} + {b} - {c}",
    "{n} has {b} {h} of {c} {t}, and {a} loose {t}. How many {t} in all?": "{b} * {c} + {a}",
}
# One story in this many belongs to the evaluation split.
_EVAL_EVERY = 4


def step_problems(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    """A story belongs to one split whatever its numbers, since the model sees only slots."""
    rng = random.Random(f"{split}:{seed}")
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < count:
        story, equation = rng.choice([*_STORIES.items()])
        words = {"n": rng.choice(NAMES), "t": rng.choice(THINGS), "h": rng.choice(HOLDERS)}
        key = story.format(a=0, b=0, c=0, p=0, **words)
        if (zlib.crc32(key.encode()) % _EVAL_EVERY == 0) != (split == "eval"):
            continue
        b, c = rng.sample(range(2, 20), 2)
        numbers = {"a": rng.randint(20, 99), "b": b, "c": c, "p": b * c}
        question = story.format(**numbers, **words)
        row = {"question": question, "equation": equation.format(**numbers)}
        rows.setdefault(question, {"id": f"{split}-{len(rows) + 1}", **row})
    return list(rows.values())
