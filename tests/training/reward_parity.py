"""A reward model's training is recorded, and TRL's RewardTrainer reads the same rows again.

As a program, it trains on one of two ranks: `python -m tests.training.reward_parity FOLDER NAME`.
"""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from refine_core.config.ranks import Ranks
from refine_core.data.records import Answer, Preference
from refine_core.distributed import RankGroup
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.stages.reward_model import train_reward_model
from refine_core.training import trainer
from tests.helpers import context_of
from tests.training.parity import BACKENDS, Case, _gradient, base_model
from tests.training.test_resume import Killed
from tests.training.tools import on_each_step

LOGGED = ("loss", "accuracy", "margin", "min_reward", "mean_reward", "max_reward")
RANKED = [
    Preference(
        i,
        ({"role": "user", "content": f"Say {i}" + "!" * i},),
        tuple(Answer("ab" * (1 + (i * 7 + rank * 3) % 11), rank) for rank in range(2 + i % 2)),
        columns={"margin": i % 3 / 2},
    )
    for i in range(12)
]
_ON_RANKS = [Case("llama", "rm"), Case("qwen3", "rm", "lora checkpointed"), Case("gemma2", "rm")]
TWO_RANKS = {
    "some": [replace(_ON_RANKS[1], backend=name) for name in ("ddp", "fsdp", "zero3")],
    "every": [replace(case, backend=name) for name in BACKENDS for case in _ON_RANKS],
}


def reward_model(folder, rows=RANKED, job=None, ranks=Ranks(), **settings):  # noqa: B008
    how = {"batch_size": 8, "learning_rate": 1e-2, "max_steps": 3} | settings
    context = context_of(folder, "reward_model", reward_model=how, **job or {})
    spec = ModelSpec.of(context.job, context.job.model)
    return train_reward_model(replace(context, ranks=ranks), spec, rows, context.job.reward_model)


def train_case(folder, base, case, ranks):
    how = {"max_grad_norm": 0, "center_rewards_coefficient": 0.1, "per_device_train_batch_size": 2}
    how |= {"lora": {"r": 4} if "lora" in case.extras else None, "eval_steps": 2}
    how |= {"gradient_checkpointing": "checkpointed" in case.extras}
    job = {"model": base, "checkpoint": {"every_steps": 1}, **BACKENDS[case.backend]}
    reward_model(folder, job=job, ranks=ranks, **how)


def record(folder, case, ranks=Ranks()):  # noqa: B008
    """For each step: the weights before it, its pairs, its gradient and its metrics."""
    steps, train_step = [], trainer.train_step
    base = base_model(folder / f"base-{ranks.rank}", case.kind)

    def recorded_step(number, setup, source, algorithm):
        backend, update = setup.backend, setup.backend.step
        trained = {n: w for n, w in backend.model.named_parameters() if w.requires_grad}
        step = {"weights": {n: backend.gather(w).clone() for n, w in trained.items()}}
        step["pairs"] = [
            (p.chosen["input_ids"], p.rejected["input_ids"]) for p in source.batches[number]
        ]

        def recorded_update():
            step["gradients"] = {n: _gradient(w).clone() for n, w in trained.items()}
            return update()

        with patch.object(backend, "step", recorded_update):
            step["log"] = train_step(number, setup, source, algorithm)
        steps.append(step)
        return step["log"]

    with patch.object(trainer, "train_step", recorded_step):
        train_case(folder / "whole", base, case, ranks)
    return base, steps


@patch.dict(os.environ, USE_HUB_KERNELS="NO")
def gaps(folder, case, ours=None):
    """The largest of the steps' differences: in what is logged, and in gradient by its length."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import RewardConfig, RewardTrainer

    base, steps = ours or record(folder, case)
    rows = [
        {"prompt": [*each.prompt], **each.columns}
        | {"chosen": [{"role": "assistant", "content": better.text}]}
        | {"rejected": [{"role": "assistant", "content": worse.text}]}
        for each in RANKED
        for better, worse in each.pairs
    ]
    how = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    lora = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=32, target_modules="all-linear")
    oracle = RewardTrainer(
        base,
        RewardConfig(str(folder), center_rewards_coefficient=0.1, **how),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        peft_config=lora if "lora" in case.extras else None,
    )
    model, found = oracle.model.train(), []
    # A pair is found only if TRL has made the same tokens of it.
    theirs = {str((row["chosen_ids"], row["rejected_ids"])): row for row in oracle.train_dataset}
    for step in steps:
        assert step["weights"].keys() == {n for n, w in model.named_parameters() if w.requires_grad}
        weights = [*map(model.get_parameter, step["weights"])]
        for weight, value in zip(weights, step["weights"].values(), strict=True):
            weight.data.copy_(value)
        batch = oracle.data_collator([theirs[str(pair)] for pair in step["pairs"]])
        loss = oracle.compute_loss(model, batch)
        a = torch.cat([x.flatten() for x in step["gradients"].values()])
        b = torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights)])
        oracle.log({"loss": loss.item()})
        logged = oracle.state.log_history[-1]
        differences = torch.tensor([step["log"][name] - logged[name] for name in LOGGED])
        found.append([differences.abs().max(), (a - b).norm() / b.norm()])
    assert len({step["log"]["loss"] for step in steps}) == 3
    return torch.tensor(found).amax(0).tolist()  # NaN stays.


def _die_in_step_2(step, _):
    if step == 2:
        raise Killed


def main(folder, which):
    rank_group = RankGroup(ranks := Ranks(int(os.environ["RANK"]), 2, 2))
    with patch("refine_core.training.setup.RankGroup", lambda _: rank_group):
        for case in TWO_RANKS[which]:
            own = Path(folder, str(case))
            torch.save(found := record(own, case, ranks), own / f"{ranks.rank}.pt")
            with suppress(Killed), on_each_step(_die_in_step_2):
                train_case(own / "broken", found[0], case, ranks)
            rank_group.gather(None)
            with on_each_step() as seen:
                train_case(own / "broken", found[0], case, ranks)
            assert len(seen) < 3


if __name__ == "__main__":
    main(*sys.argv[1:])
