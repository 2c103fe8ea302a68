"""Several LoRA adapters as one. Their factors side by side give exactly the sum of their updates.

Shapes: O = outputs, I = inputs, R = a rank.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.other import get_pattern_key
from peft.utils.save_and_load import load_peft_weights
from torch import Tensor
from torch.nn.functional import pad

from refine_core.models.adapters import Adapter

_FIRST_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_(A\.weight|embedding_A)")
_OUTPUT_LAYERS = ("lm_head", "embed_out")
_CHOICES = ("exclude_modules", "layers_to_transform", "layers_pattern")


def why_not_stackable(adapter: Adapter, later: Sequence[Adapter]) -> str | None:
    """Why no single adapter does what `adapter` does with the `later` ones on top."""
    if variant := adapter.variant:
        return f"it has {variant}"
    if any(each.config.get("target_parameters") for each in (adapter, *later)):
        return "adapters on a mixture's experts cannot be joined"
    targets = {x.rpartition(".")[2] for each in later for x in each.config["target_modules"]}
    if replaced := targets & {name.rpartition(".")[2] for name in adapter.whole_layers}:
        return f"it replaces the layer {min(replaced)}, on which a later adapter lies"
    return None


def stacked(adapters: Sequence[Adapter]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the weights of one adapter that does what these do, the earliest first."""
    last = adapters[-1]
    if len(adapters) == 1:
        return last.config, load_peft_weights(str(last.folder), "cpu")
    factors: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    weights: dict[str, Tensor] = {}
    for adapter in adapters:
        own = load_peft_weights(str(adapter.folder), "cpu")
        if last.classifies:  # It has no output layer.
            own = {k: x for k, x in own.items() if {*k.split(".")}.isdisjoint(_OUTPUT_LAYERS)}
        for first in filter(None, map(_FIRST_FACTOR.fullmatch, [*own])):
            a_RI, b_OR = own.pop(first[0]).float(), own.pop(_second(first[0])).float()
            factors[first[0]].append((a_RI, b_OR * _scale(adapter.config, first[1], len(a_RI))))
        weights |= own  # Whole layers, of which the latest counts.
    # Zeros give all layers one rank, which any server takes.
    rank = max(sum(len(a_RI) for a_RI, _ in pairs) for pairs in factors.values())
    for key, pairs in factors.items():
        a_RI, b_OR = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1)
        weights[key] = pad(a_RI, (0, 0, 0, rank - len(a_RI)))
        weights[_second(key)] = pad(b_OR, (0, rank - len(a_RI)))
    layers = sorted(_FIRST_FACTOR.sub(r"\1", key) for key in factors)
    whole = sorted({name for each in adapters for name in each.config.get("modules_to_save") or ()})
    config = {"r": rank, "lora_alpha": rank, "use_rslora": False, "target_modules": layers}
    config |= {"rank_pattern": {}, "alpha_pattern": {}, "modules_to_save": whole or None}
    return last.config | config | dict.fromkeys(_CHOICES), weights


def _second(key: str) -> str:
    return re.sub(r"A(\.weight)?$", r"B\1", key)


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    own = config.get("alpha_pattern") or {}
    alpha: float = own.get(get_pattern_key([*own], layer), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
