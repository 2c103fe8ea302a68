"""An estimate of one rank's memory in a training stage."""

from collections.abc import Collection
from dataclasses import dataclass

from refine_core.config.training import Grpo, Online, Ppo, Training

GB = 1e9
_LIBRARIES = 0.9 * GB
# Logits are computed for this many tokens at a time, in fp32, with a softmax and a gradient.
_LOGIT_TOKENS, _LOGIT_BYTES = 256, 12
_QUANTIZED_BYTES = 0.5 + 1 / 64  # Each block of 64 has a scale, of a byte at the least.


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    layers: int
    width: int
    inner_width: int
    cache_width: int
    """Of a token's keys in one layer."""
    vocabulary: int
    changes_logits: bool = False
    """Whether the model scales or caps them, so that a pass has to keep them all."""
    quantized: int = 0
    """The frozen weights that are kept in 4 bits."""


@dataclass(frozen=True)
class Machine:
    ranks: int = 1
    bf16: bool = True
    zero: int = 0
    offloaded: Collection[str] = ()
    """DeepSpeed's names for what is kept off a GPU."""
    vllm: float = 0
    """The bytes that vLLM holds during an update."""
    fsdp: bool = False


@dataclass(frozen=True)
class Estimate:
    certain: float
    """Weights, gradients and the optimiser, which no batch size changes."""
    total: float


def estimate(shape: Shape, how: Training, machine: Machine, rows: int, tokens: int) -> Estimate:
    """A pass has `rows` sequences, each taken to be of the longest length, `tokens`."""
    size = 2 if machine.bf16 else 4
    parts = [machine.ranks if machine.zero >= stage else 1 for stage in (1, 2, 3)]
    weights = size * (shape.parameters - shape.trained) + 4 * shape.trained
    weights -= round((size - _QUANTIZED_BYTES) * shape.quantized)
    if machine.zero:
        certain = (
            0.0 if "offload_param" in machine.offloaded else size * shape.parameters / parts[2]
        )
        if "offload_optimizer" not in machine.offloaded:  # The gradients go with it.
            certain += 12 * shape.trained / parts[0] + size * shape.trained / parts[1]
    elif machine.fsdp:
        certain = (weights + 12 * shape.trained) / machine.ranks
    else:
        buckets = 4 * (machine.ranks > 1)  # DDP's copy of the gradients.
        certain = weights + (12 + buckets) * shape.trained
    penalty = how.beta if isinstance(how, Grpo) else how.kl_coef if isinstance(how, Ppo) else 0
    if penalty and not how.lora:
        share = 1.0
        if isinstance(how, Grpo) and machine.zero == 3:  # Its reference is held as the weights are.
            share = ("offload_param" not in machine.offloaded) / parts[2]
        elif isinstance(how, Grpo) and not machine.zero:
            share = 4 / size / (machine.ranks if machine.fsdp else 1)
        certain += size * shape.parameters * share
    in_layer = size * (14 * shape.width + 4 * shape.inner_width) * (1.5 if how.lora else 1)
    kept = size * shape.width * shape.layers + in_layer
    passing = rows * tokens * (kept if how.gradient_checkpointing else in_layer * shape.layers)
    passing += _LOGIT_TOKENS * _LOGIT_BYTES * shape.vocabulary
    labelled = rows * (
        min(tokens, how.max_completion_length) if isinstance(how, Online) else tokens
    )
    if isinstance(how, Ppo):
        passing += labelled * shape.vocabulary * (size + _LOGIT_BYTES)
    elif shape.changes_logits:  # They, their capped copy, and the gradients of both.
        passing += labelled * shape.vocabulary * 4 * size
    casts = 2 * shape.trained * (machine.bf16 and not machine.zero)  # Autocast's copy of them.
    gathered: float = size * shape.parameters * (machine.zero == 3)
    if machine.fsdp:
        # A pass has the embeddings and two blocks whole, with their gradients. Evaluation has all.
        whole = shape.vocabulary * shape.width / shape.parameters + 2 / shape.layers
        gathered = weights + casts
        passing = max(passing + min(whole, 1) * (gathered + 4 * shape.trained), gathered)
    else:
        passing += casts
    if isinstance(how, Online) and not machine.vllm and how.vllm_mode == "colocate":
        cached = how.batch_size / machine.ranks * tokens * shape.layers * 2 * shape.cache_width
        kept_open = size * cached * bool(how.batches_ahead)  # Its rows go on after the update.
        passing = max(passing + kept_open, size * cached + gathered)
    return Estimate(certain, certain + passing + machine.vllm + _LIBRARIES)
