"""One training of ours and one of stock TRL's, on the same rollouts. As a program, it is one of two
ranks: `python -m tests.training.parity FOLDER some|every`.
"""

import math
import os
import random
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from refine_core.training.overrides import PackedGrpoTrainer
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer

from refine_core.config.ranks import Ranks
from refine_core.data.records import Problem
from refine_core.distributed import RankGroup
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Scores
from refine_core.stages import grpo
from refine_core.training.setup import Setup
from tests.training.tools import architecture, grpo_context

LOSSES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
}
KINDS = ("llama", "qwen3", "gpt2")
EVERY = list(product(KINDS, LOSSES, ("nokl", "kl"), ("full", "lora"), ("plain", "checkpointed")))
SOME = [
    ("llama", "dapo", "nokl", "full", "plain"),
    ("llama", "gspo", "kl", "lora", "checkpointed"),
    ("qwen3", "grpo", "nokl", "lora", "plain"),
    ("qwen3", "dapo", "kl", "full", "checkpointed"),
    ("gpt2", "dr_grpo", "nokl", "full", "checkpointed"),
    ("gpt2", "grpo", "kl", "lora", "plain"),
]


class OneGroupTies:
    """So on two ranks, one of them has a pass with nothing to train."""

    weights = {"score": 1.0}  # noqa: RUF012

    def score(self, rollouts):
        pairs = zip(rollouts.problems, rollouts.ids, strict=True)
        return Scores([{"score": float(p.id and sum(ids) % 5)} for p, ids in pairs])


class Recorder(TrainerCallback):
    """Each step is followed by the same nudge in place of its update, which Adam would make differ:
    it turns a gradient that is only rounding into a whole step."""

    def __init__(self):
        self.gradients, self.logs = [], []

    def on_train_begin(self, *_, model, **__):
        self.nudge(model)

    def on_pre_optimizer_step(self, *_, model, **__):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))
        model.zero_grad()
        self.nudge(model)

    def on_log(self, *_, logs, **__):
        self.logs += [logs] if "loss" in logs else []

    def nudge(self, model):
        generator = torch.Generator().manual_seed(len(self.gradients))
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.01 * torch.randn(weight.shape, generator=generator).to(weight)


def base_model(folder, kind):
    model = architecture(kind, vocab_size=258, initializer_range=0.05)
    model.generation_config.eos_token_id = list(range(225, 258))  # For uneven lengths.
    model.config.architectures = [type(model).__name__]
    for part in (model.config, model.generation_config, tiny.tokenizer()):
        part.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")  # On any rank.
    return str(folder)


def gaps(folder, case, ranks=Ranks()):  # noqa: B008
    """The largest of the steps' differences: in loss, and in gradient as a share of its length."""
    kind, loss, kl, lora, checkpointed = case
    settings = LOSSES[loss] | {
        "beta": 0.1 * (kl == "kl"),
        "lora": {"r": 4} if lora == "lora" else None,
        "gradient_checkpointing": checkpointed == "checkpointed",
        "batch_size": 16,
        "max_completion_length": 12,
        "temperature": 0.8,
        "num_iterations": 2,
        "max_steps": 2,
        "max_grad_norm": 0,
        "epsilon": 0.05,
    }
    # TRL gives no positions, so GPT-2's would count the padding before a shorter prompt.
    rng, uneven = random.Random(0), kind != "gpt2"
    rows = [Problem(i, "".join(rng.choices("ab", k=6 + 3 * i * uneven)), "1") for i in range(4)]
    context = grpo_context(folder, job={"model": base_model(folder / "base", kind)}, **settings)
    job, context, recorded = context.job, replace(context, ranks=ranks), []
    for trainer_class in (PackedGrpoTrainer, GRPOTrainer):
        setup = Setup(context, ModelSpec.of(job, job.model), job.grpo)
        with patch.object(grpo, "PackedGrpoTrainer", trainer_class):
            trainer, _ = grpo.build_trainer(setup, rows, OneGroupTies(), job.grpo)
        assert type(trainer) is trainer_class
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(recorder := Recorder())
        trainer.train()
        recorded.append(recorder)
    ours, stock = recorded
    assert ours.logs[0]["reward"] == stock.logs[0]["reward"]
    assert 0 < stock.logs[0]["frac_reward_zero_std"] < 1
    assert stock.logs[1]["loss"] != stock.logs[0]["loss"]
    losses = [abs(a["loss"] - b["loss"]) for a, b in zip(ours.logs, stock.logs, strict=True)]
    pairs = zip(ours.gradients, stock.gradients, strict=True)
    gradients = [float((a - b).norm() / b.norm()) for a, b in pairs]
    assert all(map(math.isfinite, losses + gradients))  # `max` would pass over NaN.
    return max(losses), max(gradients)


def main(folder, which):
    rank = int(os.environ["RANK"])
    rank_group = RankGroup(ranks := Ranks(rank, 2, 2))
    with patch("refine_core.training.setup.RankGroup", lambda _: rank_group):
        for number, case in enumerate({"some": SOME, "every": EVERY}[which]):
            print("gaps", *gaps(Path(folder, f"{rank}-{number}"), case, ranks))
    rank_group.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
