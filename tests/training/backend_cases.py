"""Small trainings on a backend alone, which must end alike on each backend and number of ranks."""

import random
from dataclasses import dataclass, field
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration

from refine_core.config.training import Sft
from refine_core.generation.decoding import Decoding, decode
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import labelled_output, score_rows
from refine_core.models.value_head import add_value_head
from refine_core.training.backends.base import Schedule
from tests.training.tools import architecture

STEPS, STOP = 4, 2
SCHEDULE = Schedule(updates=6, warmup=0)
SETTINGS = Sft(learning_rate=1e-3, weight_decay=0.5, lr_scheduler_type="cosine")
_RARE = 31
"""Only one row has this token, and only in every second step."""


def rows_of(step):
    rng = random.Random(step)
    rows = [[rng.randrange(3, _RARE) for _ in range(rng.randrange(5, 12))] for _ in range(4)]
    rows[1][0] = _RARE if step in (1, 3) else 3
    return [continued(row[:3], row[3:]) for row in rows]


def add_rare_weights(model):
    """As experts have: a weight that few rows reach, one that the last step reaches, and one that
    none does."""
    block = model.model.layers[0]
    block.rare, block.late, block.idle = (torch.nn.Parameter(torch.ones(32)) for _ in range(3))
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.append(given[0]))

    def scale(_, __, output):
        output = output * block.rare if _RARE in seen[-1] else output
        return output * block.late if model.is_last_step else output

    block.mlp.register_forward_hook(scale)


@dataclass(frozen=True)
class Case:
    kind: str
    keys: dict[str, Any] = field(default_factory=dict)
    lora: Any = None
    precision: str = "fp32"
    checkpointing: bool = False
    value_head: bool = False
    rare_weights: bool = False

    def base(self):
        if self.kind == "t5":
            sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
            config = T5Config(vocab_size=32, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
            torch.manual_seed(0)
            return T5ForConditionalGeneration(config)
        model = architecture(self.kind, bos_token_id=None, eos_token_id=2, **self.keys)
        return model.to(torch.bfloat16) if self.lora and self.precision == "bf16" else model

    def load(self, on_device=True):
        model = self.base()
        model.generation_config.eos_token_id = [2]
        if self.checkpointing:
            model.activation_checkpointing_enable()
        if self.rare_weights:
            add_rare_weights(model)
        if self.lora:
            model = get_peft_model(model, LoraConfig(r=3, target_modules=self.lora))
        if self.value_head:
            add_value_head(model)
        return model

    def backend(self, kind, rank_group, settings=SETTINGS):
        backend = kind(ModelSpec(self.kind, precision=self.precision), settings, rank_group)
        backend.prepare(self.load, SCHEDULE)
        return backend

    def loss(self, model, row):
        if not self.value_head:
            scores = score_rows(model, [row], aux_loss=self.kind == "mixtral")
            return -scores.logprobs.sum() + (scores.aux_loss or 0)
        output = labelled_output(model, [row], torch.device("cpu"))
        return (output.value - 1).square().sum() + output.logits.float().logsumexp(-1).sum()

    def train(self, backend, steps):
        """Return each step's gradient norm, learning rate, reference loss and sampled tokens."""
        ranks, model, figures = backend.rank_group.ranks, backend.model, []
        reference = model if self.lora else backend.frozen(lambda _: self.base())
        for step in steps:
            model.is_last_step = step == STEPS - 1
            with torch.no_grad(), backend.spec.autocast():
                sampled = self._sample(backend)
                with model.disable_adapter() if self.lora else torch.no_grad():
                    row = rows_of(step)[:1]
                    logits = labelled_output(reference.eval(), row, torch.device("cpu")).logits
            model.train()
            for row in backend.accumulate(ranks.share_of(rows_of(step))):
                with backend.spec.autocast():
                    loss = self.loss(backend.wrapped, row) / 4
                backend.backward(loss)
            figures.append([*backend.step(), logits.float().square().mean().item(), *sampled])
        return figures

    def _sample(self, backend):
        """Only the first rank does, so a collective would never end."""
        with backend.full_weights():
            with backend.full_weights():
                backend.model.eval()
            if not backend.rank_group.ranks.leads:
                return []
            [found] = decode(backend.model, [[5, 6, 2]], Decoding(3, 1.0), [random.Random(0)])
            return found.logprobs[:1]


_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_TIED = {"tie_word_embeddings": True}
CASES = {
    # The layers are large enough for the fast path to cast their weights twice.
    "bf16": Case("llama", {"intermediate_size": 2048}, precision="bf16"),
    "tied": Case("llama", _TIED | {"vocab_size": 33}, checkpointing=True),
    "gpt2": Case("gpt2", _NO_DROPOUT),
    "t5": Case("t5", value_head=True, checkpointing=True),
    "experts": Case("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 2}),
    "rare weights": Case("llama", rare_weights=True),
    "lora": Case("llama", lora="all-linear", precision="bf16", checkpointing=True),
    "lora on embeddings": Case("llama", lora=["embed_tokens", "v_proj"], value_head=True),
}


def state_of(backend):
    """Whole copies of the trained weights, and of Adam's moments, which sum the gradients."""
    found = {}
    for name, weight in backend.model.named_parameters():
        if weight.requires_grad:
            own = {"weight": weight, **backend.optimizer.state.get(weight, {})}
            found |= {f"{kind}/{name}": backend.gather(x).clone() for kind, x in own.items()}
    return found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
