"""The loss of one forward pass: weighted cross-entropies, unlikelihood, and PPO's.

Shapes: N = labelled tokens, V = vocabulary.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from refine_core.config.training import Ppo
from refine_core.models.forgetting import Forgetting, attention_mask
from refine_core.models.labels import FILLER, IGNORED, Labelled, label_count
from refine_core.models.logprobs import labelled_output, tensors
from refine_core.training.ppo import maths
from refine_core.training.ppo.experience import Experience
from refine_core.training.ppo.policy import Policy

UNLIKELY = "unlikelihood"
"""The name of the targets whose tokens are to become less likely."""
_SAMPLED = "sampled"
_LEAST_CHANCE = 1e-5


@dataclass(frozen=True)
class Row:
    """One of an update's rows. An unscored completion has neither part, and only fills a place."""

    targets: Mapping[str, Labelled] = field(default_factory=dict)
    """Sequences to imitate, by the name of their loss."""
    experience: Experience | None = None
    forgetting: Forgetting | None = None

    @property
    def sequences(self) -> Mapping[str, Labelled]:
        return {_SAMPLED: self.experience.row, **self.targets} if self.experience else self.targets

    @property
    def tokens(self) -> int:
        return sum(len(ids) for ids, _ in self.sequences.values())


def count_labels(rows: Sequence[Row]) -> Counter[str]:
    counts = Counter[str]()
    for row in rows:
        counts.update({name: label_count(own) for name, own in row.sequences.items()})
    return counts


def _likelihood(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits_NV.float(), targets_N, reduction="sum")


def _unlikelihood(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    """The sum of -log(1 - p)."""
    losses_N = torch.nn.functional.cross_entropy(logits_NV.float(), targets_N, reduction="none")
    return -(-torch.expm1(-losses_N)).clamp(min=_LEAST_CHANCE).log().sum()


@dataclass(frozen=True)
class Objective:
    weights: Mapping[str, float]
    """Of the losses that rows name."""
    ppo: tuple[Policy, Ppo] | None = None

    def __call__(
        self, model: Any, rows: Sequence[Row], counts: Mapping[str, int], device: torch.device
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return these rows' part of an update's loss and figures, given its `count_labels`.

        Each loss is a mean over the update's tokens, so the parts add up however it is split.
        """
        named = {
            name: own
            for name in counts
            if (own := [row.sequences[name] for row in rows if name in row.sequences])
        }
        every = [sequence for own in named.values() for sequence in own] or [FILLER]
        ids_BT, labels_BT = tensors(every, device)
        drawn = [row.forgetting for name in named for row in rows if name in row.sequences]
        mask = attention_mask(model, drawn, [len(ids) for ids, _ in every], device)
        output = labelled_output(model, ids_BT, labels_BT, mask)
        logits_NV, values_N = output.logits[0], output.value[0] if self.ppo else None
        targets_N = labels_BT[labels_BT != IGNORED]
        loss: Tensor = logits_NV.new_zeros((), dtype=torch.float32)
        if values_N is not None and _SAMPLED not in named:
            loss = loss + 0 * (values_N.sum() + (0 if named else logits_NV.sum()))
        figures: dict[str, Tensor] = {}
        end = 0
        for name, own in named.items():
            part = slice(end, end := end + sum(map(label_count, own)))
            own_NV = logits_NV if len(named) == 1 else logits_NV[part]
            if name == _SAMPLED:
                assert values_N is not None
                term, sums = self._ppo(own_NV, values_N[part], rows)
            else:
                mine = (_unlikelihood if name == UNLIKELY else _likelihood)(own_NV, targets_N[part])
                term, sums = self.weights[name] * mine, {f"loss/{name}": mine}
            loss = loss + term / counts[name]
            figures |= {key: value.detach() / counts[name] for key, value in sums.items()}
        return loss, figures

    def _ppo(
        self, logits_NV: Tensor, values_N: Tensor, rows: Sequence[Row]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        assert self.ppo
        (policy, how), past = self.ppo, [row.experience for row in rows if row.experience]
        old_N, old_values_N, advantages_N, returns_N = (
            torch.cat([getattr(each, name) for each in past]).to(values_N.device)
            for name in ("logprobs", "values", "advantages", "returns")
        )
        change_N = policy.logprobs(logits_NV, [each.row for each in past]) - old_N
        ratio_N = change_N.exp()
        policy_N = maths.policy_losses(ratio_N, advantages_N, how.cliprange)
        value_N = maths.value_losses(values_N, old_values_N, returns_N, how.cliprange_value)
        sums = {
            "loss/policy": policy_N.sum(),
            "loss/value": value_N.sum(),
            "clip_ratio": (policy_N > -advantages_N * ratio_N).sum(),
            "approx_kl": (ratio_N - 1 - change_N).sum(),
        }
        return sums["loss/policy"] + how.vf_coef * sums["loss/value"], sums
