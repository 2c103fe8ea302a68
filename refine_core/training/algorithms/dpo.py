"""Direct Preference Optimization (arXiv 2305.18290) and its variants, as TRL defines them.

Shapes: P = pairs, 2 = the chosen and the rejected answer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from refine_core.config.dpo import Dpo, LossType
from refine_core.models.labels import FILLER, Labelled, label_count
from refine_core.models.logprobs import score_rows, totals
from refine_core.models.transfer import tensor_like
from refine_core.training.algorithms.base import Loss, with_aux_loss


@dataclass(frozen=True, eq=False)
class Reply:
    """A prompt with one answer. Pairs that have the same object share its work in a pass."""

    labelled: Labelled
    reference: float
    """The answer's log-probability under the model that training starts from."""


@dataclass(frozen=True)
class Pair:
    chosen: Reply
    rejected: Reply

    @property
    def tokens(self) -> int:
        return len(self.chosen.labelled[0]) + len(self.rejected.labelled[0])


def count_pairs(pairs: Sequence[Pair]) -> dict[str, int]:
    return {"pairs": len(pairs), "chosen": sum(label_count(p.chosen.labelled) for p in pairs)}


def pair_losses(kind: LossType, ratios_P2: Tensor, lengths_P2: Tensor, how: Dpo) -> Tensor:
    """Each pair's loss, from the log-ratios of its answers' probabilities to the reference's."""
    beta, noise = how.beta, how.label_smoothing
    if kind in ("ipo", "sigmoid_norm"):
        ratios_P2 = ratios_P2 / lengths_P2
    chosen_P, rejected_P = (beta * ratios_P2).unbind(1)
    margin_P = beta * (ratios_P2[:, 0] - ratios_P2[:, 1])
    wins_P, loses_P = logsigmoid(margin_P), logsigmoid(-margin_P)
    match kind:
        case "sigmoid" | "sigmoid_norm":
            return -wins_P
        case "hinge":
            return (1 - margin_P).relu()
        case "ipo":
            return ((margin_P - 0.5) / beta).square()
        case "robust":
            return (noise * loses_P - (1 - noise) * wins_P) / (1 - 2 * noise)
        case "udpo":
            root = math.sqrt(odds := noise / (1 - noise))
            mixed_P = torch.logaddexp(wins_P, loses_P + math.log(odds)) if odds else wins_P
            return mixed_P * ((root + 1) / (root - 1))
        case "exo_pair":  # The KL divergence from the model's choice to the smoothed label.
            right_P, wrong_P = wins_P - math.log1p(-noise), loses_P - math.log(noise)
            return wins_P.exp() * right_P + loses_P.exp() * wrong_P
        case "nca_pair":
            return -logsigmoid(chosen_P) - (logsigmoid(-chosen_P) + logsigmoid(-rejected_P)) / 2
        case "bco_pair":
            return -logsigmoid(chosen_P) - logsigmoid(-rejected_P)
        case "sppo_hard":
            return ((chosen_P - 0.5).square() + (rejected_P + 0.5).square()) / beta**2
        case "apo_zero":
            return (-chosen_P).sigmoid() + rejected_P.sigmoid()
        case "apo_down":
            return chosen_P.sigmoid() + (-margin_P).sigmoid()
        case "discopop":  # The exponential is weighted within its exponent, so it cannot overflow.
            gate_P = margin_P / how.discopop_tau
            return (logsigmoid(gate_P) - margin_P).exp() - (-gate_P).sigmoid() * wins_P
    raise ValueError(f"{kind} is no loss of a pair.")


@dataclass(frozen=True)
class DpoLoss:
    """A mean over the update's pairs. The loss `sft` is one over its chosen tokens."""

    settings: Dpo
    aux_loss_weight: float = 0.0

    def loss(self, model: Any, rows: Sequence[Pair], normalizers: Mapping[str, int]) -> Loss:
        sides = [reply for pair in rows for reply in (pair.chosen, pair.rejected)]
        replies = {reply: reply.labelled for reply in sides}
        labelled = [*replies.values()] or [FILLER]
        scores = score_rows(model, labelled, aux_loss=bool(self.aux_loss_weight))
        if not rows:
            return Loss(0 * scores.logprobs.sum(), {})
        logps = dict(zip(replies, totals(scores.logprobs, labelled), strict=True))
        hits = dict(zip(replies, totals(scores.is_likeliest, labelled), strict=True))
        logps_P2 = torch.stack([logps[reply] for reply in sides]).view(-1, 2)
        known = [[x.reference for x in sides], [label_count(x.labelled) for x in sides]]
        references_P2, lengths_P2 = tensor_like(known, logps_P2).view(2, -1, 2)
        ratios_P2 = logps_P2 - references_P2
        pairs, tokens, how = normalizers["pairs"], normalizers["chosen"], self.settings
        value = logps_P2.new_zeros(())
        for kind, weight in how.losses:
            if kind == "sft":
                value = value - weight * logps_P2[:, 0].sum() / tokens
            else:
                value = value + weight * pair_losses(kind, ratios_P2, lengths_P2, how).sum() / pairs
        chosen_P, rejected_P = (how.beta * ratios_P2).unbind(1)
        of_pairs = {
            "rewards/chosen": chosen_P,
            "rewards/rejected": rejected_P,
            "rewards/accuracies": chosen_P > rejected_P,
            "rewards/margins": chosen_P - rejected_P,
            "logps/chosen": logps_P2[:, 0],
            "logps/rejected": logps_P2[:, 1],
        }
        metrics: dict[str, Tensor | float]
        metrics = {name: x_P.detach().sum() / pairs for name, x_P in of_pairs.items()}
        metrics["mean_token_accuracy"] = sum(hits[pair.chosen] for pair in rows) / tokens
        passes = normalizers["passes"]
        return with_aux_loss(Loss(value, metrics), scores.aux_loss, self.aux_loss_weight, passes)
