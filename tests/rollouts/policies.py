"""A policy for the engines, with no trainer around it."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model

from refine_core.config.ranks import Ranks
from refine_core.distributed import RankGroup
from refine_core.generation.loading import load_chat
from refine_core.models.loading import ModelSpec, load_model
from refine_core.rollouts.engines import open_engine
from tests.helpers import job_of


def policy_of(model, spec=None):
    parts = {"full_weights": nullcontext, "gather": torch.Tensor.detach}
    return SimpleNamespace(model=model, spec=spec, rank_group=RankGroup(Ranks()), **parts)


def adapted(model, targets="all-linear"):
    """With adapters that are not zero."""
    how = LoraConfig(r=2, lora_alpha=3, target_modules=targets)
    return moved(get_peft_model(model, how))


@torch.no_grad()
def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.05 * torch.randn_like(weight))
    return model


def opened(name, scratch, precision="fp32", engine="vllm", change=lambda own: own, **settings):
    """Return a policy and its engine."""
    spec = ModelSpec(name, precision=precision, engine=engine)
    chat = load_chat(spec)
    policy = policy_of(change(load_model(spec, chat, torch.float32)), spec)
    how = job_of("grpo", grpo={"batch_size": 8} | settings).grpo
    return policy, open_engine(policy, chat, how, "grpo", 64, scratch)
