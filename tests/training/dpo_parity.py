"""A DPO training of ours is recorded, and TRL repeats each step from the same weights and pairs.

As a program, it records on one of two ranks: `python -m tests.training.dpo_parity FOLDER`.
"""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import torch

from refine_core.config.ranks import Ranks
from refine_core.data.records import Answer, Preference
from refine_core.distributed import RankGroup
from refine_core.models import logprobs, tiny
from refine_core.models.loading import ModelSpec
from refine_core.stages.dpo import train_dpo
from refine_core.training import trainer
from tests.helpers import context_of
from tests.training.parity import BACKENDS, _gradient, base_model

BATCH, STEPS = 8, 3


def preferences(count, ranks=(0, 1, 1, 2)):
    """Uneven answers, of which some begin alike. By default each prompt has five pairs."""
    return [
        Preference(
            n,
            ({"role": "user", "content": f"Say {n}{'!' * (n % 4)}"},),
            tuple(
                Answer("ab"[place % 2] * (1 + (n + 3 * place) % 7) + str(place), rank)
                for place, rank in enumerate(ranks)
            ),
        )
        for n in range(count)
    ]


@dataclass(frozen=True)
class Case:
    loss: str = "sigmoid"
    kind: str = "llama"
    extras: str = ""
    """Any of lora and checkpointed."""
    backend: str = "ddp"
    more: dict = field(default_factory=dict)
    """Settings that both libraries have."""

    def __str__(self):
        return "-".join([*self.loss.split(), self.kind, *self.extras.split(), self.backend])

    @property
    def settings(self):
        own = {"max_steps": STEPS, "max_grad_norm": 0, "learning_rate": 1e-2, "beta": 0.3}
        noisy = {"robust", "udpo", "exo_pair"} & {*self.loss.split()}
        own |= {"loss_type": self.loss.split(), "label_smoothing": 0.2 * bool(noisy)}
        return own | self.more


ON_RANKS = [
    Case("sigmoid sft", extras=extras, backend=name)
    for name in BACKENDS
    for extras in ("", "lora checkpointed")
]


def record(folder, case, ranks=Ranks()):  # noqa: B008
    """Experts are balanced within each pass, so their model gets plain pairs in a single one."""
    steps, train_step, is_moe = [], trainer.train_step, "moe" in case.kind

    def recorded(number, setup, source, algorithm):
        backend, update = setup.backend, setup.backend.step
        named = [(n, w) for n, w in backend.model.named_parameters() if w.requires_grad]
        [batch] = source.next_batch(number).updates
        pairs = [pair for rows in batch.micro_batches for pair in rows]
        found = {"pairs": [(p.chosen.labelled, p.rejected.labelled) for p in pairs]}
        found["weights"] = {name: backend.gather(weight).clone() for name, weight in named}

        def after_backward():
            found["gradient"] = {name: _gradient(weight).clone() for name, weight in named}
            return update()

        with patch.object(backend, "step", after_backward):
            found["log"] = train_step(number, setup, source, algorithm)
        steps.append(found)
        return found["log"]

    how = case.settings | {"batch_size": BATCH, "eval_size": 0}
    how |= {"per_device_train_batch_size": BATCH if is_moe else 2}
    how |= {"lora": {"r": 4} if "lora" in case.extras else None}
    how |= {"gradient_checkpointing": "checkpointed" in case.extras}
    base = base_model(folder / "base", case.kind)
    store = folder.parent / "shared" if ranks.count > 1 else folder
    job = (context := context_of(store, "dpo", model=base, dpo=how, **BACKENDS[case.backend])).job
    rows = preferences(24, (0, 1)) if is_moe else preferences(4 * ranks.count**2)
    with patch.multiple(trainer, train_step=recorded, export_model=lambda *_: None):
        train_dpo(replace(context, ranks=ranks), ModelSpec.of(job, base), rows, job.dpo)
    return {"steps": steps, "base": base}


@patch.dict(os.environ, USE_HUB_KERNELS="NO")
def repeat_with_trl(folder, case, ours):
    """Return each step's gradient and log. TRL gets text, and runs its own reference.

    It takes one pass a step, since its `sft` would be a mean of the passes' means.
    """
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    theirs, tokenizer = [], tiny.tokenizer()

    class Replay(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            model.load_state_dict(ours["steps"][len(theirs)]["weights"], strict=False)

        def on_pre_optimizer_step(self, *_, model, **__):
            names = ours["steps"][0]["weights"]
            theirs.append({"gradient": {n: model.get_parameter(n).grad.clone() for n in names}})

        def on_log(self, *_, logs, **__):
            theirs[-1].setdefault("log", logs)

    def as_text(chosen, rejected):
        start = chosen[1].count(-100)
        parts = chosen[0][:start], chosen[0][start:], rejected[0][start:]
        return dict(
            zip(("prompt", "chosen", "rejected"), map(tokenizer.decode, parts), strict=True)
        )

    rows = [as_text(*pair) for step in ours["steps"] for pair in step["pairs"]]
    how = {"per_device_train_batch_size": BATCH, "train_sampling_strategy": "sequential"}
    how |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    how |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=32, target_modules="all-linear")
    oracle = DPOTrainer(
        ours["base"],
        args=DPOConfig(folder, **case.settings, **how),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Replay()],
        peft_config=lora if "lora" in case.extras else None,
    )
    oracle.remove_callback(PrinterCallback)
    oracle.train()
    return theirs


def gaps(folder, case, ours=None):
    """For each step, the difference in loss (above 1, as a share of it) and in gradient."""
    ours, found = ours or record(folder, case), []
    theirs = repeat_with_trl(folder, case, ours)
    assert len({step["log"]["loss"] for step in theirs}) == STEPS
    for own, other in zip(ours["steps"], theirs, strict=True):
        a, b = (torch.cat([x.flatten() for x in y["gradient"].values()]) for y in (own, other))
        loss = other["log"]["loss"]
        found += [
            abs(own["log"]["loss"] - loss) / max(1, abs(loss)),
            float((a - b).norm() / b.norm()),
        ]
    assert torch.tensor(found).isfinite().all()
    return max(found[::2]), max(found[1::2])


if __name__ == "__main__":
    group = RankGroup(Ranks(int(os.environ["RANK"]), 2, 2))
    with patch("refine_core.training.setup.RankGroup", lambda _: group):
        for each in ON_RANKS:
            # With LoRA the reference has one pass, and so the second rank has none.
            logprobs._BATCH_TOKENS = 9999 if each.extras else 300
            place = Path(sys.argv[1], str(each), str(group.ranks.rank))
            torch.save(record(place, each, group.ranks), place / "found.pt")
