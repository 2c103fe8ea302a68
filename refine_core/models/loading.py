"""Loading models, and choosing how to compute with them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
)

from refine_core.config.job import Engine, Job, Precision
from refine_core.errors import InputError, TransientError
from refine_core.models import tiny
from refine_core.models.adapters import Adapter
from refine_core.models.gpu_faults import require_given_gpus
from refine_core.models.names import (
    TINY,
    TINY_SEQ2SEQ,
    check_engine,
    check_model_name,
    has_vllm,
)
from refine_core.storage.hub import WEIGHTS, download_model, limited_waits, raise_if_outage

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Vocabulary(Protocol):
    """What a model takes from its chat format: the tokens at which it is to stop."""

    tokenizer: Any
    end_of_turn: int
    embeddings: int


@dataclass(frozen=True)
class ModelSpec:
    name: str
    chat_template: str | None = None
    precision: Precision = "auto"
    trust_remote_code: bool = False
    six_blocks: bool = False
    """Whether replies are six-block traces, which a prefilled `<think>` would break."""
    engine: Engine = "auto"

    @classmethod
    def of(cls, job: Job, name: str, six_blocks: bool = False) -> Self:
        template = job.template_of(name)
        return cls(name, template, job.precision, job.trust_remote_code, six_blocks, job.engine)

    @property
    def bf16(self) -> bool:
        """On a CPU without bf16 instructions, bf16 is several times slower than fp32."""
        if self.precision != "auto":
            return self.precision == "bf16"
        if device().type == "cuda":
            return bool(torch.cuda.is_bf16_supported(including_emulation=False))
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_tile")))

    @property
    def dtype_name(self) -> str:
        """As the engines take it."""
        return "bfloat16" if self.bf16 else "float32"

    @cached_property
    def config(self) -> Any:
        if self.name in TINY:
            return (tiny.seq2seq() if self.name == TINY_SEQ2SEQ else tiny.causal()).config
        with loading(self) as location:
            return AutoConfig.from_pretrained(location, trust_remote_code=self.trust_remote_code)

    @property
    def is_seq2seq(self) -> bool:
        if self.name in TINY:  # Under ZeRO-3, to build a model is a collective call.
            return self.name == TINY_SEQ2SEQ
        return bool(self.config.is_encoder_decoder)

    @property
    def on_vllm(self) -> bool:
        if self.engine == "auto":
            is_there = device().type == "cuda" and has_vllm()
            return is_there and self.name not in TINY and not self.is_seq2seq
        if self.engine == "vllm":
            self.check_vllm()
        return self.engine == "vllm"

    def check_vllm(self) -> None:
        check_engine("vllm", self.name)
        if self.is_seq2seq:
            raise InputError(
                f"vLLM cannot run {self.name}, an encoder-decoder model. "
                "Set engine to transformers."
            )

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(device().type, torch.bfloat16, enabled=self.bf16)


def device() -> torch.device:
    """This rank's device, which also becomes torch's current one."""
    require_given_gpus()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"This machine has {count} GPUs, too few for its ranks. Lower --nproc.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def load_model(
    spec: ModelSpec,
    chat: Vocabulary,
    dtype: torch.dtype | str | None = None,
    to_device: bool = True,
) -> Any:
    """Load weights in `dtype`; by default in the precision to compute in."""
    require_language_model(spec)
    dtype = dtype or (torch.bfloat16 if spec.bf16 else torch.float32)
    model: Any
    kind = AutoModelForSeq2SeqLM if spec.is_seq2seq else AutoModelForCausalLM
    with loading(spec, weights=WEIGHTS) as location:
        if spec.name in TINY:
            model = tiny.seq2seq() if spec.is_seq2seq else tiny.causal()
            model.to(torch.float32 if isinstance(dtype, str) else dtype)
        else:
            model = whole_model(kind, location, dtype, spec.trust_remote_code)
    model.generation_config = _for_chat(model.generation_config, chat)
    if getattr(text := model.config.get_text_config(), "output_router_logits", False):
        text.output_router_logits = False  # Sampling would fail. Training asks for them itself.
    return (model.to(device()) if to_device else model).eval()


def require_language_model(spec: ModelSpec, fix: str = "Name a language model.") -> None:
    """With tied embeddings, a classifier's files would load as one."""
    kinds = () if spec.name in TINY else spec.config.architectures or ()
    if any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise InputError(f"{spec.name} is a reward model, which writes no answers. {fix}")


def whole_model(kind: Any, location: str, dtype: torch.dtype | str, trust_remote_code: bool) -> Any:
    """transformers would fill missing weights with random ones.

    On a GPU it would also fetch kernels from the hub, and so fail without a network.
    """
    model, found = kind.from_pretrained(
        location,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(found["missing_keys"]):
        raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}.")
    return model


def save_weights(model: Any, folder: Path) -> None:
    """With its configs."""
    if not torch.cuda.is_available():  # Saving imports DeepSpeed if it is there, which would warn.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if model.can_generate():
        own = model.generation_config.to_dict()
        model.generation_config = _SavableGenerationConfig.from_dict(own)
    model.save_pretrained(folder)


def empty_model(spec: ModelSpec) -> Any:
    """The model's layers, with no storage behind their weights."""
    kind: Any = AutoModelForSeq2SeqLM if spec.is_seq2seq else AutoModelForCausalLM
    config = spec.config
    with loading(spec), torch.device("meta"):
        return kind.from_config(config, trust_remote_code=spec.trust_remote_code)


def load_configs(spec: ModelSpec, chat: Vocabulary) -> tuple[Any, Any]:
    """Return the config and the generation config that `load_model` would give the model."""
    require_language_model(spec)
    return spec.config, _for_chat(generation_config_of(spec), chat)


class _SavableGenerationConfig(GenerationConfig):
    """transformers loads a setting that it does not use, such as a temperature without
    `do_sample`, but refuses to save it again. vLLM does use that one, so all of them are kept."""

    def validate(self, strict: bool = False, *rest: Any, **named: Any) -> None:
        super().validate(False, *rest, **named)


def generation_config_of(spec: ModelSpec) -> GenerationConfig:
    with loading(spec) as location:
        try:
            return GenerationConfig.from_pretrained(location)
        except OSError:
            return GenerationConfig.from_model_config(spec.config)


def end_tokens(config: GenerationConfig) -> list[int]:
    ends = config.eos_token_id
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def _for_chat(config: GenerationConfig, chat: Vocabulary) -> GenerationConfig:
    """A copy that also stops at the chat's end tokens, and at none that the model lacks."""
    ends = dict.fromkeys([*end_tokens(config), chat.tokenizer.eos_token_id, chat.end_of_turn])
    kept = [token for token in ends if token is not None and token < chat.embeddings]
    return _SavableGenerationConfig.from_dict(config.to_dict() | {"eos_token_id": kept})


def whole_location(spec: ModelSpec) -> str:
    """The folder or the hub name for an engine to load. An adapter is merged first."""
    if Adapter.fetch(location := check_model_name(spec.name)) is None:
        return location
    with loading(spec, weights=WEIGHTS) as merged:
        return merged


@contextmanager
def loading(
    spec: ModelSpec, kind: str = "language model", weights: Sequence[str] = ()
) -> Iterator[str]:
    """Yield the folder or the hub name to load. For an adapter, that is the merged model's."""
    location = check_model_name(spec.name)
    if is_on_hub := location not in TINY and not Path(location).is_dir():
        download_model(location, weights)
    if adapter := Adapter.find(location):
        from refine_core.models.merging import merged_folder

        location = str(merged_folder(adapter, spec.trust_remote_code, bool(weights)))
    try:
        with limited_waits() if is_on_hub else nullcontext():
            yield location
    except TransientError:
        raise
    except Exception as error:  # The libraries' errors here have no common base class.
        raise_if_outage(f"the model {spec.name}", error)
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Cannot load the model {spec.name}: {cause}\nIt must be a {kind} in "
            "a folder or on the hub. Check the name, the network, and HF_TOKEN if it is gated."
        ) from None
