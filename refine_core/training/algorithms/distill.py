"""On-policy distillation: each token's divergence from the teacher, with no credit for later ones.

Shapes: N = the completions' tokens in a micro-batch, C = a chunk of them, D = a model's width,
V = vocabulary.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from refine_core.models.fast.chunked_divergence import Comparison, Logits, Terms
from refine_core.models.fast.layers import computed_by, computing_type
from refine_core.models.labels import FILLER, Labelled
from refine_core.models.loading import device
from refine_core.models.logprobs import (
    has_plain_head,
    labelled_output,
    padding_mask,
    probe_logits,
    score_rows,
    targets_of,
    unwrapped,
)
from refine_core.models.transfer import indices_on, tensor_like
from refine_core.rollouts.teacher import Paired, Teacher
from refine_core.training.algorithms.base import (
    LOGPROB_GAP,
    MAX_IMPORTANCE_RATIO,
    Loss,
    with_aux_loss,
)


class Divergence(Protocol):
    def __call__(
        self, model: Any, rows: Sequence[Paired], aux_loss: bool = False
    ) -> tuple[Terms, Tensor | None]:
        """Each row has a label. Without rows, the terms are a filler's."""
        ...


class ExactDivergence:
    """Over the whole vocabulary, from a teacher on this rank. All ranks make the same passes."""

    def __init__(
        self, teacher: Teacher, model: Any, beta: float = 1.0, temperature: float = 1.0
    ) -> None:
        self._teacher, self._model = teacher, model
        self._beta, self._temperature = beta, temperature
        self._weight_VD: Tensor | None = None
        # FSDP2 and ZeRO-3 free a layer's weight after the pass.
        head = unwrapped(model).get_output_embeddings().weight
        self._is_sharded = hasattr(model, "unshard") or hasattr(head, "ds_id")
        probe_logits(model)

    def __call__(
        self, model: Any, rows: Sequence[Paired], aux_loss: bool = False
    ) -> tuple[Terms, Tensor | None]:
        teachers = self._logits([row.teacher for row in rows] or [FILLER])
        swapped = self._teacher.swapped
        ends, others = indices_on([[*swapped], [*swapped.values()]], device())

        def logits_of(chunk: slice) -> Tensor:
            logits_CV = teachers.of(chunk, self._teacher.vocabulary)
            logits_CV[:, ends] = logits_CV[:, others]
            return logits_CV

        def compare_states(layer: Any, states_1ND: Tensor) -> Tensor:
            found.append(compare(Logits(states_1ND[0].to(computing_type(layer)), layer.weight)))
            return found[0].total.view(1, 1, 1)

        own = [row.student for row in rows] or [FILLER]
        compare = Comparison(logits_of, targets_of(own, device()), self._beta, self._temperature)
        found, mask, more = list[Terms](), None, {}
        if aux_loss:  # Padding is routed too, and must not count.
            mask = padding_mask(own, device())
            more = {"output_router_logits": True}
        with computed_by(compare_states, _plain_head(model)):
            output = labelled_output(model, own, device(), mask, **more)
        # A backend's hooks are on the model's output, so the gradient must pass through that.
        terms = (
            found[0]._replace(total=output.logits.sum())
            if found
            else compare(Logits(output.logits[0], None))
        )
        return terms, output.aux_loss if aux_loss else None

    @torch.no_grad()
    def _logits(self, rows: Sequence[Labelled]) -> Logits:
        def pass_on(layer: Any, states_1ND: Tensor) -> Tensor:
            if self._weight_VD is None:
                self._weight_VD = layer.weight.to(computing_type(layer), copy=self._is_sharded)
            return states_1ND

        with computed_by(pass_on, _plain_head(self._model)):
            states_ND = labelled_output(self._model, rows, device()).logits[0]
        weight_VD = self._weight_VD
        return Logits(states_ND if weight_VD is None else states_ND.to(weight_VD), weight_VD)


def _plain_head(model: Any) -> list[Any]:
    """The output layer, if the logits are no more than its product."""
    return [unwrapped(model).get_output_embeddings()] if has_plain_head(model) else []


@dataclass(frozen=True)
class SampledDivergence:
    """The reverse KL and its gradient, estimated without bias from the sampled tokens alone."""

    corrects_sampler: bool = False

    def __call__(
        self, model: Any, rows: Sequence[Paired], aux_loss: bool = False
    ) -> tuple[Terms, Tensor | None]:
        scores = score_rows(model, [row.student for row in rows] or [FILLER], aux_loss=aux_loss)
        own_N = scores.logprobs.detach()
        kl_N = own_N - tensor_like([x for row in rows for x in row.logprobs] or [0], own_N)
        if self.corrects_sampler and rows:
            gaps_N = own_N - tensor_like([x for row in rows for x in row.sampled], own_N)
            kl_N = kl_N * gaps_N.exp().clamp(max=MAX_IMPORTANCE_RATIO)
        # The ratio is 1, and brings the gradient of the token's probability.
        total = (kl_N * (scores.logprobs - own_N).exp()).sum()
        return Terms(total, kl_N, own_N), scores.aux_loss


@dataclass(frozen=True)
class DistillLoss:
    divergence: Divergence
    logs_gap: bool = False
    """Whether another engine than the trained model sampled."""
    aux_loss_weight: float = 0.0

    def loss(self, model: Any, rows: Sequence[Paired], normalizers: Mapping[str, int]) -> Loss:
        terms, aux_loss = self.divergence(model, rows, bool(self.aux_loss_weight))
        if not rows:
            return Loss(0 * terms.total, {})
        metrics = {"teacher_kl": terms.kl_N.sum() / normalizers["tokens"]}
        parts = zip(rows, terms.logprobs_N.split([row.labels for row in rows]), strict=True)
        if self.logs_gap and (sampled := [x for row in rows for x in row.sampled]):
            own_N = torch.cat([own_T for row, own_T in parts if row.sampled])
            gaps_N = (own_N - tensor_like(sampled, own_N)).abs()
            metrics[f"{LOGPROB_GAP}/mean"] = gaps_N.sum() / normalizers["sampled_tokens"]
            metrics[f"{LOGPROB_GAP}/max"] = gaps_N.max()
        loss = Loss(terms.total / normalizers["tokens"], metrics)
        return with_aux_loss(loss, aux_loss, self.aux_loss_weight, normalizers["passes"])
