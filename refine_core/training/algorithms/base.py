"""What an algorithm is, and what the policy-gradient ones share."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

LOGPROB_GAP = "sampling/sampling_logp_difference"
"""How far vLLM's log-probability of a token lies from the trainer's, as `/mean` and `/max`."""

MAX_IMPORTANCE_RATIO = 3.0
"""The most that a token's weight is raised for that gap, as in TRL."""

R_contra = TypeVar("R_contra", contravariant=True)


class Loss(NamedTuple):
    """One micro-batch's part of an update. The parts add up, however the update is split."""

    value: Tensor
    metrics: Mapping[str, Tensor | float]
    """Parts that add up as well, or, under a name such as `x/max`, the micro-batch's extreme."""


class Algorithm(Protocol[R_contra]):
    def loss(self, model: Any, rows: Sequence[R_contra], normalizers: Mapping[str, int]) -> Loss:
        """`normalizers` are counts over the whole update.

        Even without rows it makes one forward pass, in which every weight gets a gradient.
        """
        ...


def with_aux_loss(loss: Loss, aux_loss: Tensor | None, weight: float, passes: int) -> Loss:
    """Add a mixture of experts' load-balancing loss, as a mean over the update's passes."""
    if aux_loss is None:
        return loss
    part = aux_loss / passes
    return Loss(loss.value + weight * part, {**loss.metrics, "aux_loss": part.detach()})
