"""The supervised loss: named cross-entropies and unlikelihood, each a mean over its own tokens.

Shapes: N = labelled tokens.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from refine_core.models.forgetting import Forgetting, attention_mask
from refine_core.models.labels import FILLER, Labelled, label_count
from refine_core.models.loading import device
from refine_core.models.logprobs import score_rows
from refine_core.training.algorithms.base import Loss, with_aux_loss

REPLY = "reply"
"""The name of plain SFT's one target, whose loss is not logged a second time."""
UNLIKELY = "unlikelihood"
"""The name of the targets whose tokens are to become less likely."""
_LEAST_CHANCE = 1e-5


@dataclass(frozen=True)
class Row:
    targets: Mapping[str, Labelled] = field(default_factory=dict)
    """Sequences to imitate, by the name of their loss."""
    forgetting: Forgetting | None = None

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.targets.values())


def count_labels(rows: Sequence[Row]) -> Counter[str]:
    counts = Counter[str]()
    for row in rows:
        counts.update({name: label_count(own) for name, own in row.targets.items()})
    return counts


def targets_by_name(rows: Sequence[Row], names: Iterable[str]) -> dict[str, list[Labelled]]:
    found = {name: [row.targets[name] for row in rows if name in row.targets] for name in names}
    return {name: own for name, own in found.items() if own}


@dataclass(frozen=True)
class Supervised:
    weights: Mapping[str, float]
    """Of the losses that rows name."""
    aux_loss_weight: float = 0.0
    logs_entropy: bool = False

    def loss(self, model: Any, rows: Sequence[Row], normalizers: Mapping[str, int]) -> Loss:
        named = targets_by_name(rows, normalizers)
        every = [sequence for own in named.values() for sequence in own] or [FILLER]
        drawn = [row.forgetting for name in named for row in rows if name in row.targets]
        mask = attention_mask(model, drawn, [len(ids) for ids, _ in every], device())
        scores = score_rows(
            model, every, mask=mask, aux_loss=bool(self.aux_loss_weight), entropy=self.logs_entropy
        )
        if not named:
            return Loss(0 * scores.logprobs.sum(), {})
        value, metrics = self.terms(named, scores.logprobs, normalizers)
        if UNLIKELY not in normalizers:
            labels = sum(normalizers.get(name, 0) for name in self.weights)
            metrics = {**metrics, "mean_token_accuracy": scores.is_likeliest.sum() / labels}
            metrics |= {} if scores.entropy is None else {"entropy": scores.entropy.sum() / labels}
        passes = normalizers["passes"]
        return with_aux_loss(Loss(value, metrics), scores.aux_loss, self.aux_loss_weight, passes)

    def terms(
        self, named: Mapping[str, Sequence[Labelled]], logprobs_N: Tensor, labels: Mapping[str, int]
    ) -> Loss:
        """`logprobs_N` are those of the labels of `named`, in order."""
        value, metrics = logprobs_N.new_zeros(()), {}
        sizes = [sum(map(label_count, own)) for own in named.values()]
        for name, own_N in zip(named, logprobs_N.split(sizes), strict=True):
            if name == UNLIKELY:  # log(1 - p)
                own_N = (-torch.expm1(own_N)).clamp(min=_LEAST_CHANCE).log()
            part = -own_N.sum() / labels[name]
            value = value + self.weights[name] * part
            if name != REPLY:
                metrics[f"loss/{name}"] = part.detach()
        return Loss(value, metrics)
