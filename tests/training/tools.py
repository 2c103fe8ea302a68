from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import WeightedRewards
from refine_core.stages.grpo import train_grpo
from refine_core.stages.ppo import train_ppo
from refine_core.stages.sft import train_sft
from refine_core.training import trainer
from tests.helpers import context_of, exchange, problems

REWARDS = Path(__file__).with_name("rewards_for_tests.py")
GENERAL_TEXT = (
    "hindsight.general_text={data: {path: 'builtin:arithmetic', columns: {text: question}},"
    " batch_size: 8, max_length: 32}"
)
UNEVEN = [exchange(f"Say {i}.", "ab" * (1 + i * 7 % 11), i) for i in range(20)]


def sft(folder, rows=UNEVEN, job=None, **settings):
    context = context_of(folder, "sft", sft=settings, **job or {})
    return train_sft(context, ModelSpec.of(context.job, context.job.model), rows, context.job.sft)


def grpo_context(folder, reward="digits", weight=1, job=None, **settings):
    rewards = [{"function": f"{REWARDS}:{reward}", "weight": weight}]
    defaults = {"rewards": rewards, "max_completion_length": 8, "batch_size": 8}
    return context_of(folder, "grpo", grpo=defaults | settings, **job or {})


def grpo(folder, reward="digits", rows=None, **settings):
    """`reward` names one of rewards_for_tests.py, or is a `Reward`."""
    is_named = isinstance(reward, str)
    context = grpo_context(folder, reward if is_named else "digits", **settings)
    job = context.job
    reward = WeightedRewards(job.grpo.rewards) if is_named else reward
    return train_grpo(context, ModelSpec.of(job, job.model), rows or problems(11), reward, job.grpo)


def ppo(folder, reward="digits", job=None, **settings):
    defaults = {"rewards": f"{REWARDS}:{reward}", "max_completion_length": 8, "batch_size": 8}
    context = context_of(folder, "ppo", ppo=defaults | settings, **job or {})
    job = context.job
    reward = WeightedRewards(job.ppo.rewards)
    return train_ppo(context, ModelSpec.of(job, job.model), problems(11), reward, job.ppo)


@contextmanager
def on_each_step(before=lambda step, setup: None):
    """Yield the list that gets each step's `Setup`."""
    seen, train_step = [], trainer.train_step

    def watched(step, setup, *rest):
        seen.append(setup)
        before(step, setup)
        return train_step(step, setup, *rest)

    with patch.object(trainer, "train_step", watched):
        yield seen


def ending_often(folder, kind="causal"):
    """A tiny model whose completions have uneven lengths."""
    model = getattr(tiny, kind)()
    model.generation_config.eos_token_id = list(range(220, 258))
    model.save_pretrained(folder)
    tiny.tokenizer(tiny.CHATML if kind == "causal" else None).save_pretrained(folder)
    return str(folder)


def architecture(kind, layers=2, kernel=None, **keys):
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes | keys)
    return AutoModelForCausalLM.from_config(config, attn_implementation=kernel).eval()


def weights(stage_folder):
    tensors = load_file(stage_folder / "model" / "model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])
