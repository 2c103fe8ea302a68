"""The divergence between two models' next-token distributions, without the logits of all tokens.

It is the generalised Jensen-Shannon divergence of GKD (Agarwal et al., arXiv 2306.13649).

Shapes: N = tokens, C = a chunk of them, D = a model's width, V = vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CHUNK = 256
_LEAST_LOGIT = -1e4


def divergence(student_CV: Tensor, teacher_CV: Tensor, beta: float) -> Tensor:
    """Of log-probabilities. At a `beta` of 0 it is KL(teacher, student), and at 1 the reverse."""
    if beta in (0, 1):
        return _kl(student_CV, teacher_CV) if beta else _kl(teacher_CV, student_CV)
    mixture_CV = torch.logaddexp(student_CV + math.log1p(-beta), teacher_CV + math.log(beta))
    return beta * _kl(teacher_CV, mixture_CV) + (1 - beta) * _kl(student_CV, mixture_CV)


def _kl(first_CV: Tensor, second_CV: Tensor) -> Tensor:
    return (first_CV.exp() * (first_CV - second_CV)).sum(1)


class Logits(NamedTuple):
    """What an output layer would multiply. Without a weight, the states are the logits."""

    states_ND: Tensor
    weight_VD: Tensor | None

    def of(self, chunk: slice, vocabulary: int) -> Tensor:
        if self.weight_VD is None:  # A model may rule a token out, and 0 times infinity is NaN.
            return self.states_ND[chunk, :vocabulary].float().clamp(min=_LEAST_LOGIT)
        return (self.states_ND[chunk] @ self.weight_VD[:vocabulary].T).float()


class Terms(NamedTuple):
    total: Tensor
    """The sum over the tokens, and all that has a gradient."""
    kl_N: Tensor
    """From the student to the teacher."""
    logprobs_N: Tensor
    """The student's, of its targets."""


@dataclass(frozen=True)
class Comparison:
    teacher: Callable[[slice], Tensor]
    """The logits of a chunk. The student's are cut to as many, since embeddings may be padded."""
    targets_N: Tensor
    beta: float
    temperature: float

    def __call__(self, student: Logits) -> Terms:
        apply: Any = _Compared.apply
        return Terms(*apply(*student, self, torch.is_grad_enabled()))


class _Compared(torch.autograd.Function):
    """Takes a chunk's gradient while it has the chunk's logits, so none is kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any, states_ND: Tensor, weight_VD: Tensor | None, how: Comparison, learns: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        student = Logits(states_ND, None if weight_VD is None else weight_VD.to(states_ND.dtype))
        for_states_ND = torch.zeros_like(states_ND) if learns else None
        for_weight_VD = None
        if learns and weight_VD is not None and ctx.needs_input_grad[1]:
            for_weight_VD = torch.zeros_like(weight_VD, dtype=torch.float32)
        terms, kls, logprobs = [], [], []
        for chunk in (slice(i, i + _CHUNK) for i in range(0, len(states_ND), _CHUNK)):
            teacher_CV = how.teacher(chunk).div_(how.temperature).log_softmax(1)
            logits_CV = student.of(chunk, size := teacher_CV.shape[1]).div_(how.temperature)
            with torch.set_grad_enabled(learns):
                student_CV = logits_CV.requires_grad_(learns).log_softmax(1)
                terms_C = divergence(student_CV, teacher_CV, how.beta)
                total = terms_C.sum()
            terms.append(terms_C.detach())
            kls.append(terms[-1] if how.beta == 1 else _kl(student_CV, teacher_CV))
            logprobs.append(student_CV.gather(1, how.targets_N[chunk, None])[:, 0])
            if for_states_ND is None:
                continue
            slopes_CV = torch.autograd.grad(total, logits_CV)[0].div_(how.temperature).to(states_ND)
            if student.weight_VD is None:
                for_states_ND[chunk, :size] = slopes_CV
            else:
                for_states_ND[chunk] = slopes_CV @ student.weight_VD[:size]
            if for_weight_VD is not None:
                for_weight_VD[:size] += slopes_CV.T @ states_ND[chunk]
        ctx.slopes = for_states_ND, for_weight_VD
        ctx.mark_non_differentiable(kl_N := torch.cat(kls), logprobs_N := torch.cat(logprobs))
        return torch.cat(terms).sum(), kl_N, logprobs_N

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        slopes, ctx.slopes = ctx.slopes, None
        return *(None if x is None else x.mul_(gradients[0]) for x in slopes), None, None
