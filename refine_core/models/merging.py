"""An adapter that is named as a model. It is merged into its base once, in the scratch folder.

So every engine and backend loads a plain model, and a reference is the model with the adapter.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

from refine_core.config.environment import scratch
from refine_core.errors import InputError
from refine_core.models import lora, tiny
from refine_core.models.adapters import HEADS, Adapter
from refine_core.models.classifier import has_head
from refine_core.models.loading import ModelSpec, generation_config_of, loading, save_weights
from refine_core.models.names import TINY, TINY_SEQ2SEQ, check_model_name
from refine_core.models.quantization import bitsandbytes
from refine_core.storage.files import file_lock, json_digest, new_folder
from refine_core.storage.hub import ADAPTER_CONFIG, WEIGHTS

logger = logging.getLogger(__name__)

_EMBEDDINGS = re.compile(r"\.(embed_(tokens|in|out)|wte|shared|lm_head)(\.base_layer)?\.weight$")


def merged_folder(adapter: Adapter, trusted: bool, with_weights: bool) -> Path:
    """Without weights it has only the configs and the tokenizer, and is made at once."""
    every = adapter.down_to_base()
    base = ModelSpec(adapter.base, trust_remote_code=trusted)
    try:
        check_model_name(every[-1].base)
    except InputError:
        raise InputError(
            f"The adapter {every[-1].name} lies on {every[-1].base}, where there is no model. "
            f"Correct base_model_name_or_path in its {ADAPTER_CONFIG}."
        ) from None
    stamps = [_stamp(each.folder) for each in every], _version_of(every[-1].base)
    folder = scratch() / "merged" / json_digest([stamps, with_weights])[:16]
    with file_lock(folder.with_suffix(".lock")), torch.random.fork_rng(devices=[]):
        if not folder.is_dir():
            adapter.require_same_base()
            with new_folder(folder) as draft, lora.fitting(adapter, base.name):
                if with_weights:
                    logger.info(f"Merging the adapter {adapter.name} into {base.name}.")
                    save_weights(lora.merged(on_base(adapter, base)), draft)
                else:
                    _without_code(_config(adapter, base), base).save_pretrained(draft)
                _tokenizer(adapter, base).save_pretrained(draft)
                if not adapter.classifies:
                    _generation_config(adapter, base).to_json_file(draft / "generation_config.json")
    return folder


def on_base(adapter: Adapter, base: ModelSpec) -> Any:
    """The PEFT model, in fp32 on the CPU."""
    from peft import PeftModel

    config, how = _config(adapter, base), {"trust_remote_code": base.trust_remote_code}
    tokens = config.get_text_config().vocab_size
    config.get_text_config().vocab_size = base.config.get_text_config().vocab_size
    with loading(base, weights=WEIGHTS) as location:
        model, found = kind_of(config).from_pretrained(
            write_tiny(location) if location in TINY else location,
            config=config,
            dtype=torch.float32,
            use_kernels=False,
            output_loading_info=True,
            **how,
        )
        if missing := [key for key in found["missing_keys"] if key.split(".")[0] not in HEADS]:
            raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
    if tokens != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    if (revision := adapter.config.get("revision")) not in (None, "main"):
        logger.warning(f"{adapter.name} asks for revision {revision} of its base, but gets main.")
    bitsandbytes()
    with lora.fitting(adapter, base.name):
        strictly: dict[str, Any] = {"torch_device": "cpu", "strict_adapter_check": "error"}
        return PeftModel.from_pretrained(model, str(adapter.folder), **strictly).eval()


def kind_of(config: Any) -> Any:
    """The class that loads a model of this config."""
    if has_head(config):
        return AutoModelForSequenceClassification
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def write_tiny(name: str, folder: Path | None = None) -> Path:
    """A `tiny:` model as files; by default in the scratch folder."""
    if folder is None:
        folder = scratch() / "merged" / json_digest([name, torch.__version__])[:16]
        with file_lock(folder.with_suffix(".lock")):
            return folder if folder.is_dir() else write_tiny(name, folder)
    with new_folder(folder) as draft:
        save_weights(tiny.seq2seq() if name == TINY_SEQ2SEQ else tiny.causal(), draft)
        _own_tokenizer(ModelSpec(name)).save_pretrained(draft)
    return folder


def _config(adapter: Adapter, base: ModelSpec) -> Any:
    """The base's, with the head and the further tokens that the adapter brings."""
    config, shapes = ModelSpec(base.name, trust_remote_code=base.trust_remote_code).config, {}
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"The adapter {adapter.name} lies on {base.name}, which is quantized and cannot take "
            f"it exactly. Set base_model_name_or_path in its {ADAPTER_CONFIG} to the original."
        )
    with suppress(InputError):  # A check for a cluster has no weights.
        shapes = shapes_in(adapter.weights)
    text = config.get_text_config()
    sizes = [shape[0] for key, shape in shapes.items() if _EMBEDDINGS.search(key)]
    text.vocab_size = max(sizes, default=text.vocab_size)
    if adapter.classifies:
        outputs = [shape[0] for key, shape in shapes.items() if HEADS & {*key.split(".")}]
        config.num_labels = min(outputs, default=1)
        config.architectures = [
            f"{type(config).__name__[: -len('Config')]}ForSequenceClassification"
        ]
        # It scores the last token that is not this one.
        if (pad := _tokenizer(adapter, base).pad_token_id) is not None:
            text.pad_token_id = pad
    return config


def _without_code(config: Any, base: ModelSpec) -> Any:
    """A model's own code is saved only with its weights, so this points to the base's."""
    with loading(base) as location:
        for key, name in getattr(config, "auto_map", {}).items():
            if isinstance(name, str) and "--" not in name:
                config.auto_map[key] = f"{location}--{name}"
    return config


def shapes_in(file: Path) -> dict[str, list[int]]:
    if file.suffix != ".safetensors":
        return {key: [*x.shape] for key, x in torch.load(file, "meta", weights_only=True).items()}
    with safe_open(file, "pt") as stored:
        return {key: stored.get_slice(key).get_shape() for key in stored.keys()}  # noqa: SIM118


def _tokenizer(adapter: Adapter, base: ModelSpec) -> Any:
    if not (adapter.folder / "tokenizer_config.json").is_file():
        return _own_tokenizer(base)
    how = {"trust_remote_code": base.trust_remote_code, "config": base.config}
    return AutoTokenizer.from_pretrained(adapter.folder, **how)


def _own_tokenizer(spec: ModelSpec) -> Any:
    if spec.name in TINY:
        return tiny.tokenizer(None) if spec.name == TINY_SEQ2SEQ else tiny.tokenizer()
    with loading(spec) as location:
        return AutoTokenizer.from_pretrained(location, trust_remote_code=spec.trust_remote_code)


def _generation_config(adapter: Adapter, base: ModelSpec) -> Any:
    if (adapter.folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(adapter.folder)
    if base.name in TINY:
        return GenerationConfig.from_model_config(base.config)
    return generation_config_of(base)


def _version_of(name: str) -> object:
    """Changes when a whole model does. To hash one would take too long for every load."""
    from huggingface_hub import try_to_load_from_cache

    if (location := check_model_name(name)) in TINY:
        return location, torch.__version__
    if Path(location).is_dir():
        return _stamp(Path(location))
    return location, str(try_to_load_from_cache(location, "config.json"))  # It holds the commit.


def _stamp(folder: Path) -> object:
    files = ((path.name, path.stat()) for path in sorted(folder.iterdir()) if path.is_file())
    return str(folder.resolve()), [(name, x.st_size, x.st_mtime_ns) for name, x in files]
