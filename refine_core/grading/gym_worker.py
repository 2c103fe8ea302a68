"""The worker process that asks reasoning-gym's scorers, within a limit on time and memory."""

import json
from functools import lru_cache

from refine_core.data.gym import tasks
from refine_core.data.gym.source import COLUMN
from refine_core.errors import InputError, excerpt
from refine_core.grading.math.pool import Outcome, serve

_item = lru_cache(maxsize=4096)(tasks.item)


def judge(name: str, question: str, *spellings: str) -> Outcome:
    """Whether the item that a row names takes the answer in any of its spellings."""
    try:
        named = json.loads(name)
        task, options = named["task"], json.dumps(named["options"], sort_keys=True)
        dataset, entry = _item(task, options, named["item"])
    except InputError as error:
        return f"the column {COLUMN} names no item: {error}"
    except (ValueError, TypeError, KeyError, AttributeError):
        return f"the column {COLUMN} names no item: {excerpt(name)}"
    if entry["question"].strip() != question.strip():
        return f"the question is not that of the item in the column {COLUMN}"
    return any(tasks.is_right(task, dataset, entry, answer) for answer in spellings)


if __name__ == "__main__":
    serve(judge)
