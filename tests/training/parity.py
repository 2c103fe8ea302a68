"""A training of ours is recorded, and stock TRL repeats each step from the same weights and rows.

As a program, it records on one of two ranks: `python -m tests.training.parity FOLDER NAME`.
"""

import math
import os
import random
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch

from refine_core.config.ranks import Ranks
from refine_core.data.records import Problem
from refine_core.distributed import RankGroup
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.collector import RolloutCollector
from refine_core.rollouts.rewards import Scores
from refine_core.stages.grpo import train_grpo
from refine_core.stages.sft import train_sft
from refine_core.training import trainer
from refine_core.training.sources import online
from tests.helpers import context_of
from tests.training.tools import UNEVEN, architecture

LOSSES = {
    "sft": {},
    "dapo": {},
    "grpo": {"loss_type": "grpo", "mask_truncated_completions": True, "scale_rewards": "batch"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "epsilon_high": 0.1},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "named_gspo": {"loss_type": "gspo"},
    "rloo": {"loss_type": "rloo"},
}
# GSPO as TRL's paper index sets it up.
TRLS_GSPO = LOSSES["gspo"] | {"epsilon": 3e-4, "epsilon_high": 4e-4}
KINDS = {
    "llama": {},
    "qwen3": {},
    "gpt2": dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "gemma2": {"final_logit_softcapping": 0.5},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    | {"router_aux_loss_coef": 0.5},
}
BACKENDS = {"ddp": {}, "fsdp": {"fsdp": True}} | {
    f"zero{n}": {"deepspeed": f"zero{n}"} for n in "123"
}
BATCH, STEPS = 16, 3


@dataclass(frozen=True)
class Case:
    kind: str
    loss: str
    extras: str = ""
    """Any of kl, lora, checkpointed, and gap: a sampler whose probabilities are off."""
    backend: str = "ddp"

    def __str__(self):
        return "-".join([self.kind, self.loss, *self.extras.split(), self.backend])

    @property
    def settings(self):
        """In the names that both libraries use. Experts are balanced within each pass."""
        own = {"max_steps": STEPS, "max_grad_norm": 0, "learning_rate": 1e-2}
        own["per_device_train_batch_size"] = BATCH if self.kind == "qwen3_moe" else 4
        if self.loss == "sft":
            return own
        own |= {"beta": 0.1 * ("kl" in self.extras), "num_iterations": 2, "num_generations": 4}
        own |= {"max_completion_length": 12, "temperature": 0.8}
        own |= {} if self.loss == "named_gspo" else {"epsilon": 0.05}
        return own | LOSSES[self.loss]


SOME = [
    Case("llama", "dapo"),
    Case("llama", "gspo", "kl lora checkpointed"),
    Case("qwen3", "grpo", "lora gap"),
    Case("gpt2", "dr_grpo", "kl checkpointed gap"),
    Case("gemma2", "dapo", "kl"),
    Case("qwen3_moe", "dapo"),
    Case("llama", "named_gspo"),
    Case("qwen3", "named_gspo", "kl"),
    Case("llama", "rloo"),
    Case("llama", "rloo", "kl"),
    Case("qwen3", "rloo", "kl lora checkpointed"),
    Case("llama", "sft"),
    Case("gpt2", "sft", "lora checkpointed"),
    Case("qwen3_moe", "sft"),
]
_EXTRAS = [" ".join(each) for each in product(("", "kl"), ("", "lora"), ("", "checkpointed"))]
EVERY = [
    Case(kind, loss, extras)
    for kind, loss, extras in product(("llama", "qwen3", "gpt2"), LOSSES, _EXTRAS)
    if not (loss == "sft" and "kl" in extras)
]
_ON_RANKS = [
    Case("llama", "sft"),
    Case("llama", "dapo"),
    Case("qwen3", "gspo", "kl checkpointed"),
    Case("llama", "grpo", "kl lora gap"),
    Case("gpt2", "sft", "lora checkpointed"),
    Case("gemma2", "dr_grpo"),
    Case("llama", "rloo", "kl"),
]
TWO_RANKS = {
    "some": [replace(case, backend=name) for name in BACKENDS for case in _ON_RANKS[:3]],
    "every": [replace(case, backend=name) for name in BACKENDS for case in _ON_RANKS[3:]],
}


class OneGroupTies:
    """So on two ranks, one of them has a pass with nothing to train. One answer is unscored."""

    weights = {"score": 1.0}  # noqa: RUF012

    def score(self, rollouts):
        pairs = zip(rollouts.problems, rollouts.ids, strict=True)
        parts = [{"score": float(p.id and sum(ids) % 5)} for p, ids in pairs]
        if 2 in (ids := [problem.id for problem in rollouts.problems]):
            parts[ids.index(2)] = {"score": None}
        return Scores(parts)


def base_model(folder, kind):
    model = architecture(kind, vocab_size=258, initializer_range=0.05, **KINDS[kind])
    model.generation_config.eos_token_id = list(range(225, 258))  # For uneven lengths.
    model.config.architectures = [type(model).__name__]
    for part in (model.config, model.generation_config, tiny.tokenizer()):
        part.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")  # On any rank.
    return str(folder)


def _gradient(weight):
    if hasattr(weight, "ds_id") or hasattr(weight, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_grad

        return safe_get_full_grad(weight)
    return weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad


def record(folder, case, ranks=Ranks()):  # noqa: B008
    """For each step: the weights before it, its rows, its gradient and its metrics."""
    found, step, collect = defaultdict(list), trainer.train_step, RolloutCollector.collect

    def recorded_step(number, setup, source, algorithm):
        backend, update, next_batch = setup.backend, setup.backend.step, source.next_batch

        def trained(value_of):
            named = backend.model.named_parameters()
            return {n: value_of(w).to("cpu", copy=True) for n, w in named if w.requires_grad}

        def recorded_batch(number):
            [only] = (batch := next_batch(number)).updates
            if case.loss == "sft":
                found["rows"] += [r.targets["reply"] for rows in only.micro_batches for r in rows]
            return batch

        found["weights"].append(trained(backend.gather))
        with (
            patch.object(source, "next_batch", recorded_batch),
            patch.object(
                backend, "step", lambda: found["gradients"].append(trained(_gradient)) or update()
            ),
        ):
            found["logs"].append(step(number, setup, source, algorithm))
        return found["logs"][-1]

    def recorded_rollouts(*given):
        collected, rng = collect(*given), random.Random(0)
        for each in collected.trajectories:
            each.logprobs[:] = [
                x + rng.gauss(0, float("gap" in case.extras)) for x in each.logprobs
            ]
            prompt = each.token_ids[: -len(each.logprobs)]
            found["rows"].append((prompt, each.completion_ids, each.logprobs, each.reward))
        return collected

    how = case.settings | {"batch_size": BATCH, "eval_size": 0}
    how |= {"lora": {"r": 4} if "lora" in case.extras else None}
    how |= {"gradient_checkpointing": "checkpointed" in case.extras}
    method, base = "sft" if case.loss == "sft" else "grpo", base_model(folder / "base", case.kind)
    keys = {"model": base, method: how, **BACKENDS[case.backend]}
    context = replace(context_of(folder, method, **keys), ranks=ranks)
    given, open_engine = (context, ModelSpec.of(context.job, base)), online.open_engine
    # TRL gives no positions, so GPT-2's would count the padding before a shorter prompt.
    rng, uneven = random.Random(0), case.kind != "gpt2"
    rows = [Problem(i, "".join(rng.choices("ab", k=6 + 3 * i * uneven)), "1") for i in range(4)]
    with (
        patch.multiple(trainer, train_step=recorded_step, export_model=lambda *_: None),
        patch.object(RolloutCollector, "collect", recorded_rollouts),
        patch.object(
            online,
            "open_engine",
            lambda *a: replace(open_engine(*a), is_exact="gap" not in case.extras),
        ),
    ):
        if method == "sft":
            train_sft(*given, UNEVEN, context.job.sft)
        else:
            train_grpo(*given, rows, OneGroupTies(), context.job.grpo)
    return dict(found, base=base)


@patch.dict(os.environ, USE_HUB_KERNELS="NO")
def repeat_with_trl(folder, case, ours):
    """Return TRL's gradients and logs."""
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer, SFTConfig, SFTTrainer

    gradients, logged, batches = [], [], []

    class Replay(TrainerCallback):
        def on_step_begin(self, _, state, *__, model, **___):
            for name, weight in ours["weights"][state.global_step].items():
                model.get_parameter(name).data.copy_(weight)

        def on_pre_optimizer_step(self, *_, model, **__):
            named = model.named_parameters()
            gradients.append({n: w.grad.to("cpu", copy=True) for n, w in named if w.requires_grad})

        def on_log(self, *_, logs, **__):
            logged.extend([logs] if "loss" in logs else [])

    def rollouts(*_):
        batches.append(ours["rows"][len(batches) * BATCH :][:BATCH])
        names = ("prompt_ids", "completion_ids", "logprobs", "recorded")
        return dict(zip(names, map(list, zip(*batches[-1], strict=True)), strict=True))

    def score(recorded, **_):
        return recorded

    class Oracle(GRPOTrainer):
        def compute_loss(self, *given, **named):
            with patch.object(self, "use_vllm", "gap" in case.extras):
                return super().compute_loss(*given, **named)

    class RlooOracle(RLOOTrainer):
        """It takes no `rollout_func`."""

        def _generate_single_turn(self, *_):
            return rollouts()["completion_ids"]

        def _tokenize_prompts(self, *_):
            prompts = [row[0] for row in ours["rows"][len(batches) * BATCH :][:BATCH]]
            return prompts, None, {}

    model = AutoModelForCausalLM.from_pretrained(ours["base"], dtype=torch.float32)
    if "lora" in case.extras:
        lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=32, target_modules="all-linear")
        model = get_peft_model(model, lora)
    how = case.settings | {"output_dir": folder, "logging_steps": 1, "save_strategy": "no"}
    how |= {"gradient_accumulation_steps": BATCH // how["per_device_train_batch_size"]}
    how |= {"use_cpu": not torch.cuda.is_available(), "bf16": False, "disable_tqdm": True}
    how |= {"report_to": "none", "activation_checkpointing": False, "pad_to_multiple_of": None}
    parts = {"model": model, "processing_class": tiny.tokenizer(), "callbacks": [Replay()]}
    if case.loss == "sft":
        rows = Dataset.from_list([{"input_ids": i, "labels": own} for i, own in ours["rows"]])
        how |= {"train_sampling_strategy": "sequential", "max_length": None}
        arguments = SFTConfig(**how, dataset_kwargs={"skip_prepare_dataset": True})
        oracle = SFTTrainer(args=arguments, train_dataset=rows, **parts)
    elif case.loss == "rloo":
        del how["loss_type"]
        parts["train_dataset"] = Dataset.from_dict({"prompt": ["?"] * BATCH})
        parts["reward_funcs"] = lambda **_: [reward for *_, reward in batches[-1]]
        oracle = RlooOracle(args=RLOOConfig(**how), **parts)
    else:
        how |= TRLS_GSPO if case.loss == "named_gspo" else {}
        arguments = GRPOConfig(**how, vllm_importance_sampling_mode="token_truncate")
        parts["train_dataset"] = Dataset.from_dict({"prompt": ["?"] * BATCH})
        with patch.dict(os.environ, TRL_EXPERIMENTAL_SILENCE="1"):
            oracle = Oracle(args=arguments, reward_funcs=score, rollout_func=rollouts, **parts)
    oracle.remove_callback(PrinterCallback)
    oracle.train()
    return gradients, logged


def gaps(folder, case, ours=None):
    """The largest of the steps' differences: in loss, and in gradient as a share of its length."""
    ours = ours or record(folder, case)
    gradients, logged = repeat_with_trl(folder, case, ours)
    assert len({line["loss"] for line in logged}) == STEPS
    if case.loss != "sft":
        assert 0 < logged[0]["frac_reward_zero_std"] < 1 or case.loss == "grpo"
        assert logged[1]["clip_ratio/region_mean"] > 0
    losses, lengths = [], []
    for step, theirs in enumerate(gradients):
        losses.append(abs(ours["logs"][step]["loss"] - logged[step]["loss"]))
        assert ours["gradients"][step].keys() == theirs.keys()
        a, b = (
            torch.cat([x[n].flatten() for n in theirs]) for x in (ours["gradients"][step], theirs)
        )
        lengths.append(float((a - b).norm() / b.norm().clamp(min=1e-12)))  # All may be clipped.
    assert all(map(math.isfinite, losses + lengths))  # `max` would pass over NaN.
    return max(losses), max(lengths)


def main(folder, which):
    rank_group = RankGroup(ranks := Ranks(int(os.environ["RANK"]), 2, 2))
    with patch("refine_core.training.setup.RankGroup", lambda _: rank_group):
        for case in TWO_RANKS[which]:
            found = record(Path(folder, f"{case}-{ranks.rank}"), case, ranks)
            torch.save(found, Path(folder, f"{case}-{ranks.rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
