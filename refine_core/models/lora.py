"""LoRA adapters: the layers that can have one, and merging them into the model."""

import warnings
from collections import Counter
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer

from refine_core.config.training import Online, Training
from refine_core.errors import InputError

# PEFT warns that a tied weight with an adapter would be merged wrongly, which `merged` sees to,
# and that a checkpoint then holds the embeddings. Flan-T5's config calls them tied in error.
_HANDLED = ".*(tie_word_embeddings=|save_embedding_layers)"


def with_adapters(model: Any, how: Training, stage: str, on_vllm: bool) -> Any:
    """Raise if an adapter could not be trained, sampled from or exported."""
    assert how.lora
    warnings.filterwarnings("ignore", _HANDLED)
    key, is_seq2seq = f"{stage}.lora.target_modules", model.config.is_encoder_decoder
    inputs, output = model.get_input_embeddings(), model.get_output_embeddings()
    task = "SEQ_CLS" if hasattr(model, "score") else "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"
    try:
        adapted = get_peft_model(model, LoraConfig(task_type=task, **how.lora.model_dump()))
    except ValueError as error:
        raise InputError(f"{key}: {' '.join(str(error).split())}") from None
    tied = _tied_layers(adapted)
    feeds_vllm = isinstance(how, Online) and (on_vllm or how.vllm_mode == "server")
    for name, layer in _adapted_layers(adapted).items():
        if is_seq2seq and layer is not output and layer.weight is inputs.weight:
            fault = "is one of the embeddings that encoder and decoder must share. Remove it."
        elif feeds_vllm and layer in tied:
            fault = (
                "shares its weight with another layer, so vLLM would apply its adapter to both. "
                "Remove it, or set engine to transformers."
            )
        else:
            continue
        raise InputError(f"{key}: {name.rpartition('.')[2]!r} {fault}")
    return adapted


def merged(model: Any) -> Any:
    """Return the plain model. If an adapter changes one of two tied layers, they are untied."""
    if _tied_layers(model):
        for layer in _sharing_layers(model):  # All of them, since the config has one switch.
            layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        config = model.get_base_model().config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {n: x.get_base_layer() for n, x in model.named_modules() if isinstance(x, LoraLayer)}


def _sharing_layers(model: Any) -> list[Any]:
    """Those whose weight is also another layer's."""
    weights = {x: dict(x.named_parameters(recurse=False)).get("weight") for x in model.modules()}
    uses = Counter(weights.values())
    return [layer for layer, weight in weights.items() if weight is not None and uses[weight] > 1]


def _tied_layers(model: Any) -> set[Any]:
    """Those that share their weight, and have an adapter."""
    return {*_sharing_layers(model)} & {*_adapted_layers(model).values()}
