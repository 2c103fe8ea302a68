"""QLoRA's frozen model, whose linear layers bitsandbytes keeps in 4 bits (arXiv 2305.14314)."""

import logging
import sys
from copy import deepcopy
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import BitsAndBytesConfig

from refine_core.config.job import Job
from refine_core.config.training import Lora
from refine_core.errors import InputError, missing_extra
from refine_core.models.adapters import HEADS


@cache
def bitsandbytes() -> Any:
    """The package, if it is installed. Call this before PEFT imports it, as it does for any LoRA.

    On some CPUs its import would download and load a kernel from the hub, which we never use.
    """
    if find_spec("bitsandbytes") is None:
        return None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})


def require_4_bits(job: Job, stage: str, runs_here: bool = True) -> None:
    key = f"{stage}.lora.load_in_4bit"
    if job.fsdp or job.deepspeed:
        other = "fsdp" if job.fsdp else "deepspeed"
        raise InputError(
            f"{key}: `{other}` cannot hold 4-bit weights. Remove one of the two. Without "
            f"`{other}`, each rank has the whole model in 4 bits."
        )
    if runs_here and find_spec("bitsandbytes") is None:
        raise missing_extra("qlora", key)


def in_4_bits(model: Any, lora: Lora, bf16: bool, device: torch.device) -> Any:
    """A copy of a model on the CPU. Each layer reaches the device only as it is quantized."""
    layer_kind = bitsandbytes().nn.Linear4bit
    how = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=lora.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=lora.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=torch.bfloat16 if bf16 else torch.float32,
    )
    small = type(model).from_pretrained(
        None,
        config=deepcopy(model.config),
        state_dict=model.state_dict(),
        dtype=model.dtype,
        quantization_config=how,
        device_map={"": device},
        use_kernels=False,
    )
    if model.can_generate():
        small.generation_config = model.generation_config
    for head in HEADS & dict(model.named_children()).keys():  # It is trained, and so stays fp32.
        setattr(small, head, getattr(model, head).to(device))
    for layer in small.modules():
        if isinstance(layer, layer_kind):
            # Else the first evaluation repacks the weights for a kernel that has no gradient.
            layer.support_avx512bf16_for_cpu = False
    return small


def dequantized(weight: Tensor) -> Tensor:
    """The values that a 4-bit weight stands for. Any other weight is returned as it is."""
    if (state := getattr(weight, "quant_state", None)) is None:
        return weight
    whole: Tensor = bitsandbytes().functional.dequantize_4bit(weight.data, state)
    return whole
