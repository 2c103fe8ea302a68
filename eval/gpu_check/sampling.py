"""How often local sampling waits for the device."""

import random
from dataclasses import replace
from unittest.mock import patch

import torch

from eval.gpu_check.harness import Figures, require
from eval.gpu_check.models import TINY
from eval.gpu_check.steps import commonest
from eval.gpu_check.waits import recorded_waits
from refine_core.generation.decoding import BURST, Decoding, decode
from refine_core.models.loading import device

_BURSTS = 4
_SAMPLINGS = {
    "greedy": Decoding(0, 0.0),
    "sampled": Decoding(0, 1.0, min_tokens=2),
    "top-p": Decoding(0, 0.7, top_p=0.9, raw_logprobs=True),
    "top-k": Decoding(0, 0.7, top_k=20),
}


def sampling_waits() -> Figures:
    """It looks at its rows once in each burst of tokens, however many rows and layers there are."""
    most = 0.0
    for name, how in _SAMPLINGS.items():
        with patch.dict(BURST, cpu=BURST["cuda"]):
            waits = _waits(how)
        require(bool(waits), f"{name} decoding has results, but no wait was seen")
        require(
            len(waits) <= _BURSTS,
            f"{name} decoding waits {len(waits)} times in {_BURSTS} bursts: {commonest(waits)}",
        )
        most = max(most, len(waits) / _BURSTS / BURST["cuda"])
    return {"waits for each token": most}


def _waits(how: Decoding) -> list[str]:
    """Two rows share each prompt, and some wait for the slots of those that end early."""
    torch.manual_seed(0)
    model = TINY.causal.model().to(place := device()).eval()
    model.generation_config.eos_token_id = [model.config.eos_token_id]
    prompts, burst = [[1 + row // 2] * (3 + row // 2) for row in range(6)], BURST["cuda"]
    limits, most = [burst * count for count in (1, _BURSTS, 2, _BURSTS, 1, 1)], burst * _BURSTS
    how = replace(how, max_tokens=most, min_tokens=most, limits=limits)
    with (
        torch.autocast(place.type, torch.bfloat16, place.type == "cuda"),
        recorded_waits() as waits,
    ):
        decode(model, prompts, how, [*map(random.Random, range(6))], slots=4)
    return waits
