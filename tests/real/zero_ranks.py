"""One rank of test_zero.py. It takes every case in turn, since DeepSpeed is slow to import."""

import json
import math
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from refine_core.config.ranks import Ranks
from refine_core.config.training import Sft
from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.models.loading import ModelSpec
from refine_core.training.backends.base import Schedule
from refine_core.training.backends.deepspeed import DeepSpeed

SETTINGS = Sft(
    batch_size=6,
    learning_rate=0.01,
    weight_decay=0.5,
    max_grad_norm=0.5,
    lr_scheduler_type="cosine",
)
SCHEDULE = Schedule(updates=6, warmup=1)
_AUTO = dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")
_WARMUP = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto")
FILES = {
    "round_robin": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "sub_groups": {
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 500,
            "stage3_param_persistence_threshold": 0,
        }
    },
    # DeepSpeed has another optimiser class for this.
    "fp32_sums": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}},
    "own_training": {
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "AdamW", "params": _AUTO | {"torch_adam": True}},
        "scheduler": {"type": "WarmupDecayLR", "params": _WARMUP | {"total_num_steps": "auto"}},
    },
}
CASES = ["zero1", "zero2", "zero3", "zero1_offload", "zero2_offload", "zero3_offload"]
CASES += ["round_robin", "sub_groups", "own_training", "fp32_sums bf16"]
CASES += ["zero2 lora", "zero3 lora", "zero1 bf16", "zero3 bf16", "zero3 lora bf16"]
REFUSED = {
    "overlap_com: Extra": {"zero_optimization": {"stage": 3, "overlap_com": True}},
    "does not recognize LR scheduler Warm": {"scheduler": {"type": "Warm"}},
    "optimizer.params.lr=0.5 vs": {"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}},
}


def loader(folder, case=""):
    def load(_):
        model = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
        torch.manual_seed(0)
        lora = LoraConfig(r=3, target_modules=["q_proj", "down_proj"])
        return get_peft_model(model, lora) if "lora" in case else model

    return load


def prepared(folder, case, rank_group):
    name = case.split()[0]
    spec = ModelSpec(str(folder / "base"), precision="bf16" if "bf16" in case else "fp32")
    choice = name if name.startswith("zero") else str(folder / f"{name}.json")
    backend = DeepSpeed(spec, SETTINGS, rank_group, choice)
    backend.prepare(loader(folder, case), SCHEDULE)
    return backend


def rows_of(update):
    """Their number changes, and with it the number of passes."""
    generator = torch.Generator().manual_seed(update)
    return torch.randint(31, (6 * (1 + update % 2), 7), generator=generator)


def train(backend, updates, scale=1.0):
    ranks, figures = backend.rank_group.ranks, []
    for update in updates:
        rows = rows_of(update)
        for ids in backend.accumulate(ranks.share_of(rows).split(3)):
            with backend.spec.autocast():
                loss = backend.wrapped(input_ids=ids, labels=ids).loss
            backend.backward(scale * loss * len(ids) / len(rows))
        figures.append(backend.step())
        with backend.full_weights(), backend.full_weights(), torch.no_grad():
            for _ in range(ranks.rank):  # The first rank makes no pass at all.
                logits_of(backend.model, backend)
    return figures


def logits_of(model, backend):
    with torch.no_grad(), backend.spec.autocast():
        return model(input_ids=rows_of(0)).logits.float()


def weights_of(backend):
    return {name: backend.gather(w).clone() for name, w in backend.model.named_parameters()}


def unbroken(folder, rank_group, found):
    for case in CASES:
        backend = prepared(folder, case, rank_group)
        own = found[case] = {"figures": train(backend, range(2))}
        backend.save(folder / case / "2")
        own["figures"] += train(backend, range(2, 6))
        own["logits"], own["weights"] = logits_of(backend.model, backend), weights_of(backend)
        with backend.full_weights():
            own["logits within"] = logits_of(backend.model, backend)
            own["weights within"] = weights_of(backend)
        if "lora" in case:
            with backend.model.disable_adapter():
                own["reference"] = logits_of(backend.model, backend)
        else:
            reference = backend.frozen(loader(folder))
            own["reference held"] = reference.lm_head.weight.numel()
            own["reference"] = logits_of(reference, backend)
        own["other held"] = loader(folder)(False).lm_head.weight.numel()
        own["diverged"] = train(backend, [0], math.inf if rank_group.ranks.leads else 1)[0][0]

        backend = prepared(folder, case, rank_group)
        backend.load(folder / case / "2")
        own["resumed"] = train(backend, range(2, 6)), weights_of(backend)
    with patch("refine_core.training.backends.zero_config.ROUND_ROBIN", ""):  # As in format 1.
        backend = prepared(folder, "round_robin", rank_group)
    assert backend.wrapped.optimizer.round_robin_gradients
    train(backend, range(2))
    backend.save(folder / "reordered")
    (backend := prepared(folder, "round_robin", rank_group)).load(folder / "reordered")
    found["reordered"] = train(backend, range(2, 6)) and weights_of(backend)
    for message, content in REFUSED.items():
        path = folder / f"bad-{rank_group.ranks.rank}.json"
        path.write_text(json.dumps({"zero_optimization": {"stage": 2}} | content))
        try:
            prepared(folder, path.stem, rank_group)
        except InputError as error:
            found[message] = str(error)


def resumed(folder, rank_group, found, start):
    for case in CASES:
        backend = prepared(folder, case, rank_group)
        backend.load(folder / case / str(start))
        found[case] = train(backend, range(start, start + 2)), weights_of(backend)
        backend.save(folder / case / str(start + 2))


def main(folder, rank, count, start):
    rank_group, found = RankGroup(Ranks(rank, count, count)), {}
    if start:
        resumed(folder, rank_group, found, start)
    else:
        unbroken(folder, rank_group, found)
    if rank == 0:
        torch.save(found, folder / "found.pt")
    rank_group.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
