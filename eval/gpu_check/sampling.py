"""How often local sampling waits for the device."""

import random
from dataclasses import replace

import torch

from eval.gpu_check.harness import Figures, require
from eval.gpu_check.models import TINY
from eval.gpu_check.steps import commonest
from eval.gpu_check.waits import recorded_waits
from refine_core.generation.decoding import Decoding, decode
from refine_core.models.loading import device

_SAMPLINGS = {
    "greedy": Decoding(0, 0.0),
    "sampled": Decoding(0, 1.0, min_tokens=2),
    "top-p": Decoding(0, 0.7, top_p=0.9, raw_logprobs=True),
    "top-k": Decoding(0, 0.7, top_k=20),
}


def sampling_waits() -> Figures:
    """A start may wait a few times, but no more often for more rows or layers."""
    most = 0.0
    for name, how in _SAMPLINGS.items():
        waits, steps = _waits(how, rows=2, layers=1, limit=3)
        at_start = max(0, len(waits) - steps)
        waits, steps = _waits(how, rows=8, layers=3, limit=12)
        require(bool(waits), f"{name} decoding has results, but no wait was seen")
        require(
            len(waits) <= at_start + steps,
            f"{name} decoding waits {len(waits)} times in {steps} steps: {commonest(waits)}",
        )
        most = max(most, len(waits) / steps)
    return {"waits for each step": most}


def _waits(how: Decoding, rows: int, layers: int, limit: int) -> tuple[list[str], int]:
    """With the steps taken. Two rows share each prompt, and the rows end one by one."""
    torch.manual_seed(0)
    shape = replace(TINY.causal, sizes=TINY.causal.sizes | {"num_hidden_layers": layers})
    model = shape.model().to(place := device()).eval()
    model.generation_config.eos_token_id = [model.config.eos_token_id]
    prompts = [[1 + row // 2] * (3 + row // 2) for row in range(rows)]
    how = replace(how, max_tokens=limit, limits=[limit - row for row in range(rows)])
    with (
        torch.autocast(place.type, torch.bfloat16, place.type == "cuda"),
        recorded_waits() as waits,
    ):
        sampled = decode(model, prompts, how, [*map(random.Random, range(rows))])
    return waits, max(len(each.ids) for each in sampled)
