"""Models with random weights, in the shapes of real ones or tiny."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from refine_core.models import tiny
from refine_core.models.names import CHATML

_BYTES = len(tiny.tokenizer())
_END = _BYTES - 1


@dataclass(frozen=True)
class Shape:
    name: str
    kind: str
    sizes: dict[str, Any]

    def config(self) -> Any:
        tokens = {"bos_token_id": None, "eos_token_id": _END, "pad_token_id": _END}
        return AutoConfig.for_model(self.kind, **tokens, **self.sizes)

    def model(self) -> Any:
        config = self.config()
        kind: Any = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
        return kind.from_config(config)

    def save(self, folder: Path) -> Path:
        """In bf16, as most models are published."""
        torch.manual_seed(0)
        model = self.model().to(torch.bfloat16)
        model.save_pretrained(folder)
        template = None if model.config.is_encoder_decoder else CHATML
        _tokenizer(model.config.vocab_size, template).save_pretrained(folder)
        return folder


@dataclass(frozen=True)
class Size:
    name: str
    causal: Shape
    seq2seq: Shape
    learning_rate: float
    """A few steps at this rate move the causal model far, and do not make it diverge."""


def _qwen3(name: str, vocabulary: int, width: int, layers: int, heads: int, head: int) -> Shape:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": 3 * width}
    sizes |= {"num_hidden_layers": layers, "max_position_embeddings": 40_960}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 2, "head_dim": head}
    return Shape(name, "qwen3", sizes | {"tie_word_embeddings": True})


def _t5(name: str, vocabulary: int, width: int, layers: int, heads: int) -> Shape:
    sizes = {"vocab_size": vocabulary, "d_model": width, "d_ff": 4 * width, "d_kv": width // heads}
    sizes |= {"num_layers": layers, "num_heads": heads, "decoder_start_token_id": _END - 1}
    return Shape(name, "t5", sizes)


REAL = Size(
    "real",
    _qwen3("Qwen3-0.6B", 151_936, 1024, 28, 16, 128),
    _t5("T5-base", 32_128, 768, 12, 12),
    1e-4,
)
# vLLM's CPU kernels take no attention head that is smaller than 32.
TINY = Size(
    "tiny", _qwen3("tiny Qwen3", _BYTES, 64, 2, 2, 32), _t5("tiny T5", _BYTES, 64, 2, 2), 3e-3
)


def _tokenizer(vocabulary: int, chat_template: str | None) -> PreTrainedTokenizerFast:
    """It reads bytes. The rest of the vocabulary is words that only a model writes."""
    bytewise = tiny.tokenizer()
    parts = json.loads(bytewise.backend_tokenizer.to_str())
    parts["model"]["vocab"] |= {f"w{token}": token for token in range(_BYTES, vocabulary)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(parts)),
        eos_token=bytewise.eos_token,
        pad_token=bytewise.pad_token,
        chat_template=chat_template,
    )
