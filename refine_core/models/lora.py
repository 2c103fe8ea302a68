"""LoRA adapters: adding new or stored ones to a model, saving them, and merging them into it."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils.save_and_load import load_peft_weights
from safetensors.torch import save_file
from torch import Tensor

from refine_core.config.training import ADAPTER_SHAPE, Lora, Online, Training
from refine_core.errors import InputError, RefineError
from refine_core.models.adapters import CLASSIFIES, HEADS, Adapter
from refine_core.models.quantization import bitsandbytes
from refine_core.storage.files import write_json
from refine_core.storage.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS

# PEFT warns that a tied weight with an adapter would be merged wrongly, which `merged` sees to,
# and that a checkpoint then holds the embeddings. Flan-T5's config calls them tied in error.
_HANDLED = ".*(tie_word_embeddings=|save_embedding_layers|no longer tied|to a meta parameter)"
_TRAINED, _AT_START = "default", "at_start"
_AS_MODEL = "Name it as the job's `model` instead, to train a new adapter on top."


def with_adapters(model: Any, how: Training, stage: str, on_vllm: bool) -> Any:
    """Raise if an adapter could not be trained, sampled from or exported."""
    assert how.lora
    warnings.filterwarnings("ignore", _HANDLED)
    bitsandbytes()
    key = f"{stage}.lora.{'adapter' if how.lora.adapter else 'target_modules'}"
    is_seq2seq = model.config.is_encoder_decoder
    inputs, output = model.get_input_embeddings(), model.get_output_embeddings()
    task = CLASSIFIES if hasattr(model, "score") else "SEQ_2_SEQ_LM" if is_seq2seq else "CAUSAL_LM"
    try:
        if how.lora.adapter:
            adapted = _with_stored(model, Adapter.at(how.lora.adapter), how.lora, task)
        else:
            own = how.lora.model_dump(include={*ADAPTER_SHAPE, "lora_dropout"})
            adapted = get_peft_model(model, LoraConfig(task_type=task, **own))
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


def _with_stored(model: Any, adapter: Adapter, lora: Lora, task: str) -> Any:
    """The adapter twice: to be trained, and frozen as the reference."""
    if odd := adapter.variant or (adapter.whole_layers and "modules_to_save"):
        raise InputError(f"{adapter.name} has {odd}, and only plain LoRA goes on. {_AS_MODEL}")
    if adapter.classifies != (task == CLASSIFIES):
        raise InputError(f"{adapter.name} is {'not ' * (task == CLASSIFIES)}a classifier's.")
    own = {"task_type": task, "lora_dropout": lora.lora_dropout, "inference_mode": False}
    with fitting(adapter, "the stage's model"):
        weights = load_peft_weights(str(adapter.weights.parent), "cpu")
        for key in [k for k in weights if ".lora_" not in k and HEADS.isdisjoint(k.split("."))]:
            # PEFT stores a copy of the embeddings beside an adapter on them.
            name = key.removeprefix("base_model.model.").replace(".base_layer", "")
            copy, first = weights.pop(key), model.get_parameter(name)
            if copy.shape != first.shape or not (
                first.is_meta or torch.equal(first.to(copy), copy)
            ):
                raise InputError(f"{adapter.name} also replaces {name}. {_AS_MODEL}")
        configs = [LoraConfig.from_pretrained(str(adapter.folder)) for _ in range(2)]
        for config in configs:
            vars(config).update(own, base_model_name_or_path=model.name_or_path)
        adapted: Any = get_peft_model(model, configs[0])
        adapted.add_adapter(_AT_START, configs[1])
        for name in (_TRAINED, _AT_START):
            found: Any = set_peft_model_state_dict(adapted, weights, name)
            lacking = [key for key in found.missing_keys if name in key.split(".")]
            if stray := [*lacking, *found.unexpected_keys]:
                raise ValueError(f"only one of the two has {stray[0]}")
    adapted.set_adapter(_TRAINED)
    return adapted


@contextmanager
def fitting(adapter: Adapter, model: str) -> Iterator[None]:
    warnings.filterwarnings("ignore", _HANDLED)
    try:
        yield
    except (RefineError, OSError):
        raise
    except Exception as error:  # The libraries' errors here have no common base class.
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The adapter {adapter.name} does not load on {model}: {cause}. Use the model that it "
            "was trained on, and check that its files are whole."
        ) from None


@contextmanager
def as_at_start(model: Any) -> Iterator[None]:
    """Within it, the model computes as it did before its first step."""
    if _AT_START not in model.peft_config:
        with model.disable_adapter():
            yield
        return
    model.set_adapter(_AT_START, inference_mode=True)
    try:
        yield
    finally:
        model.set_adapter(_TRAINED)


def save_adapter(model: Any, base: str, folder: Path) -> None:
    config = model.peft_config[_TRAINED].to_dict() | {"inference_mode": True, "revision": None}
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    write_adapter(config, weights, base, folder)


def write_adapter(
    config: Mapping[str, Any], weights: Mapping[str, Tensor], base: str, folder: Path
) -> None:
    """PEFT's own files, in a fixed order and without its blank model card."""
    own = {key: sorted(x) if isinstance(x, set) else x for key, x in sorted(config.items())}
    write_json(folder / ADAPTER_CONFIG, own | {"base_model_name_or_path": base})
    tensors = {key: weight.contiguous() for key, weight in weights.items()}
    save_file(tensors, folder / ADAPTER_WEIGHTS[0], {"format": "pt"})


def merged(model: Any) -> Any:
    """Return the plain model. If an adapter changes one of two tied layers, they are untied."""
    if unties(model):
        for layer in _sharing_layers(model):  # All of them, since the config has one switch.
            layer.weight = torch.nn.Parameter(layer.weight.clone(), requires_grad=False)
        config = model.get_base_model().config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def unties(model: Any) -> bool:
    return bool(_tied_layers(model))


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
