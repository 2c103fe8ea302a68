"""The probability that a model gives to text that it did not write.

Shapes: B = rows, T = positions, N = labelled tokens, V = vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from refine_core.inference.chat import IGNORED
from refine_core.storage.journal import UNKEPT, Journal

Labelled = tuple[list[int], list[int]]
"""Token ids, and beside each the same id or `IGNORED`."""

_BATCH_TOKENS = 2048


def labelled_logits(model: Any, ids_BT: Tensor, labels_BT: Tensor) -> Tensor:
    """Return the logits that predict each label, in row order, for rows padded on the right.

    Only those positions reach the output layer. Padding needs no mask, since no label follows it.
    """
    wanted_BT = torch.nn.functional.pad(labels_BT[:, 1:] != IGNORED, (0, 1))
    inner = getattr(model, "module", model)  # DDP and DeepSpeed wrap the model.
    hook = inner.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: (inputs[0][wanted_BT][None],)
    )
    try:
        logits_NV: Tensor = model(input_ids=ids_BT, use_cache=False).logits[0]
    finally:
        hook.remove()
    return logits_NV


def padded(rows: Sequence[list[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


@torch.no_grad()
def label_logprobs(
    model: Any,
    rows: Sequence[Labelled],
    temperature: float = 1.0,
    title: str | None = None,
    journal: Journal = UNKEPT,
) -> list[list[float]]:
    """Return, for each row, the log-probability of each of its labels."""

    def compute(batch: list[int], advance: Callable[[float], None]) -> list[list[float]]:
        ids_BT = padded([rows[i][0] for i in batch], 0).to(model.device)
        labels_BT = padded([rows[i][1] for i in batch], IGNORED).to(model.device)
        wanted_BT = labels_BT[:, 1:] != IGNORED
        logits_NV = labelled_logits(model, ids_BT, labels_BT).float() / temperature
        logprobs_N = -torch.nn.functional.cross_entropy(
            logits_NV, labels_BT[:, 1:][wanted_BT], reduction="none"
        )
        advance(len(batch))
        return [part.tolist() for part in logprobs_N.split(wanted_BT.sum(dim=1).tolist())]

    return journal.open([rows, temperature], title).work(_batches(rows), compute, title)


def _batches(rows: Sequence[Labelled]) -> list[list[int]]:
    waiting, batches = sorted(range(len(rows)), key=lambda i: -len(rows[i][0])), []
    while waiting:
        size = max(1, _BATCH_TOKENS // len(rows[waiting[0]][0]))
        batches.append(waiting[:size])
        waiting = waiting[size:]
    return batches
