"""Token sequences with a label on each token that carries loss."""

from collections.abc import Sequence

IGNORED = -100

Labelled = tuple[list[int], list[int]]
"""Token ids, and beside each the same id or `IGNORED`."""

FILLER: Labelled = [0, 0], [IGNORED, 0]
"""For a pass with nothing to train: all ranks make each one, and give every weight a gradient."""


def continued(prompt: Sequence[int], reply: Sequence[int]) -> Labelled:
    return [*prompt, *reply], [IGNORED] * len(prompt) + list(reply)


def label_count(row: Labelled) -> int:
    return len(row[1]) - row[1].count(IGNORED)
