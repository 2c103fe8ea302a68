"""What a training stage needs before its loop: the other ranks, the chat format and the model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from transformers import set_seed
from transformers.trainer_utils import align_special_tokens

from refine_core.config.training import Training
from refine_core.context import Context
from refine_core.distributed import RankGroup
from refine_core.errors import TransientError
from refine_core.generation.loading import load_chat
from refine_core.generation.local import LocalGenerator
from refine_core.models.classifier import IS_BACKENDS, load_classifier
from refine_core.models.loading import ModelSpec, device, load_model, whole_location
from refine_core.models.logprobs import probe_logits
from refine_core.models.lora import as_at_start, with_adapters
from refine_core.models.quantization import in_4_bits, require_4_bits
from refine_core.models.value_head import add_value_head
from refine_core.training.backends.base import Schedule
from refine_core.training.backends.choice import backend_for
from refine_core.training.checkpoints.store import DRAFTS


@dataclass(frozen=True)
class Reference:
    """The model as it was before training: a frozen copy, or with LoRA the same weights."""

    model: Any
    copy: Any | None

    @contextmanager
    def __call__(self) -> Iterator[Any]:
        with as_at_start(self.model) if self.copy is None else nullcontext():
            yield self.model if self.copy is None else self.copy


class Setup:
    """One rank's view of a training stage. It has a `model` only after `prepare`.

    With `classifies`, that model is a sequence classifier with one output.
    """

    def __init__(
        self, context: Context[Any], spec: ModelSpec, settings: Training, classifies: bool = False
    ) -> None:
        self.context, self.spec, self.settings = context, spec, settings
        self.classifies = classifies
        self.is_quantized = bool(settings.lora and settings.lora.load_in_4bit)
        if self.is_quantized:
            require_4_bits(context.job, context.stage)
        whole_location(spec)  # An adapter is merged now, before ZeRO-3 shards all that loads.
        self.chat, self.rank_group = load_chat(spec), RankGroup(context.ranks)
        self.chat.require_trainable()
        self.chat.add_end_token()
        self.drafts = context.folder / DRAFTS
        self.micro_batch = settings.micro_batch(context.ranks.count, context.stage)
        self.backend = backend_for(context.job, spec, settings, self.rank_group)

    @property
    def model(self) -> Any:
        return self.backend.model

    def require_same(self, rows: int) -> None:
        """Each rank selects the rows itself, and a grader's time-out on one could drop a row."""
        if len(set(counts := self.rank_group.gather(rows))) > 1:
            raise TransientError(f"The ranks found different numbers of rows: {counts}. Run again.")

    def prepare(
        self, updates: Sequence[int], dropout: bool = False, value_head: bool = False
    ) -> None:
        """Give the backend its model. `updates` has each step's count of optimiser updates."""

        def load(to_device: bool) -> Any:
            model = self.load_trainable(to_device, self.is_quantized)
            if not dropout:
                _turn_off_dropout(model)
            if value_head:
                add_value_head(model)
            if self.settings.gradient_checkpointing:
                model.activation_checkpointing_enable()
            return model

        total, warmup = sum(updates), self.settings.warmup_steps
        warmup = math.ceil(total * warmup) if warmup < 1 else sum(updates[: int(warmup)])
        self.backend.prepare(load, Schedule(total, warmup))
        if self.classifies:
            setattr(self.model, IS_BACKENDS, True)
        elif not value_head:
            with self.spec.autocast():
                probe_logits(self.model)

    def load_trainable(self, to_device: bool, quantized: bool = False) -> Any:
        """Trained weights are fp32, since bf16 would round a small update to nothing."""
        lora = self.settings.lora
        dtype = "auto" if lora and self.spec.bf16 else torch.float32
        to_device &= not quantized
        if self.classifies:
            model = load_classifier(self.spec, dtype, to_device, self.context.job.seed)
        else:
            model = load_model(self.spec, self.chat, dtype, to_device)
        align_special_tokens(model, self.chat.tokenizer)
        if lora and quantized:
            model = in_4_bits(model, lora, self.spec.bf16, device())
        set_seed(self.context.job.seed)
        if lora is None:
            return model
        return with_adapters(model, self.settings, self.context.stage, self.spec.on_vllm)

    @contextmanager
    def inference(self) -> Iterator[Any]:
        """All ranks enter together. Each may then run the model as often as it likes."""
        with self.backend.full_weights(), self.spec.autocast():
            yield self.model

    def generator(self, batch_size: int) -> LocalGenerator:
        """On the trained model, for use within `inference`."""
        check_stop = self.rank_group.raise_if_stopping
        return LocalGenerator(self.model, self.chat, batch_size, check_stop=check_stop)


def _turn_off_dropout(model: Any) -> None:
    """Activation checkpointing needs training mode, and attention keeps its rate as a number."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
