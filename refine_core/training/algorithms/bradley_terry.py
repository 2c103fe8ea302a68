"""A reward model's loss: the chance that one answer is preferred is the sigmoid of its lead.

Shapes: P = pairs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from refine_core.models.classifier import Encoded, scores_of
from refine_core.models.labels import FILLER
from refine_core.models.transfer import tensor_like
from refine_core.training.algorithms.base import Loss

PAIRS = "pairs"


@dataclass(frozen=True)
class Pair:
    chosen: Encoded
    rejected: Encoded
    margin: float = 0.0
    """The lead that the chosen answer is to have beyond the usual."""

    @property
    def tokens(self) -> int:
        return len(self.chosen["input_ids"]) + len(self.rejected["input_ids"])


def sides_of(pairs: Sequence[Pair]) -> list[Encoded]:
    return [pair.chosen for pair in pairs] + [pair.rejected for pair in pairs]


@dataclass(frozen=True)
class BradleyTerry:
    center_rewards_coefficient: float = 0.0

    def loss(self, model: Any, rows: Sequence[Pair], normalizers: Mapping[str, int]) -> Loss:
        if not rows:
            return Loss(0 * scores_of(model, [{"input_ids": FILLER[0]}]).sum(), {})
        return self.terms(rows, scores_of(model, sides_of(rows)), normalizers[PAIRS])

    def terms(self, pairs: Sequence[Pair], scores: Tensor, total: int) -> Loss:
        """`scores` are those of `sides_of(pairs)`, which are some of `total` pairs."""
        chosen_P, rejected_P = scores.chunk(2)
        lead_P, wanted_P = chosen_P - rejected_P, tensor_like([p.margin for p in pairs], scores)
        centring_P = self.center_rewards_coefficient * (chosen_P + rejected_P) ** 2
        metrics = {
            "accuracy": (lead_P > 0).sum() / total,
            "margin": lead_P.sum() / total,
            "min_reward": scores.min(),
            "mean_reward": scores.sum() / (2 * total),
            "max_reward": scores.max(),
        }
        value = (centring_P - logsigmoid(lead_P - wanted_P)).sum() / total
        return Loss(value, {name: figure.detach() for name, figure in metrics.items()})
