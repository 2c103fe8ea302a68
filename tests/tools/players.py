"""A tiny model that has learnt to call `add`, and checks that hold for any trajectory."""

import random
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from refine_core.data.records import Conversation, Problem
from refine_core.generation.tool_calls import call_of
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import score_rows
from refine_core.rollouts.collector import RolloutCollector
from refine_core.rollouts.players import TokenPlayer
from refine_core.stages.builders import listed_rewards
from refine_core.stages.grpo import train_grpo
from refine_core.stages.ppo import train_ppo
from tests.helpers import context_of
from tests.training.tools import architecture, sft

GAMES = Path(__file__).with_name("games.py")
ROWS = [Problem(i, f"{i}.", None, columns={"target": 2 + i % 3}) for i in range(10)]


def demonstration(number):
    rng, total = random.Random(number), 0
    turns = [{"role": "user", "content": f"{number % 10}. Go."}]
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        total += (n := rng.randint(1, 3))
        turns.append({"role": "assistant", "content": "", "tool_calls": [call_of("add", {"n": n})]})
        turns.append({"role": "tool", "name": "add", "content": str(total)})
    return Conversation(number, (*turns, {"role": "assistant", "content": "ok"}))


def caller(folder):
    """Its heads have a size that vLLM takes."""
    sizes = {"vocab_size": 258, "hidden_size": 64, "head_dim": 32, "intermediate_size": 128}
    ends = {"eos_token_id": 257, "bos_token_id": None, "max_position_embeddings": 1024}
    architecture("llama", **sizes, **ends, initializer_range=0.02).save_pretrained(folder / "start")
    tiny.tokenizer().save_pretrained(folder / "start")
    how = {"max_steps": 140, "batch_size": 4, "learning_rate": 1e-2, "warmup_steps": 10}
    how |= {"environment": f"{GAMES}:Counter", "eval_size": 0, "logging_steps": 70}
    job = {"model": str(folder / "start"), "checkpoint": {"every_steps": 999}}
    sft(folder, [*map(demonstration, range(400))], job, **how)
    return str(folder / "sft/model")


def train(method, folder, model, job=None, environment="Counter", **settings):
    how = {"environment": environment and f"{GAMES}:{environment}", "max_turns": 3, "batch_size": 8}
    how |= {"max_completion_length": 200, "max_steps": 2, "learning_rate": 1e-3, "eval_size": 0}
    how |= {"temperature": 0.7} | ({"num_ppo_epochs": 1} if method == "ppo" else {})
    keys = {"model": model, "checkpoint": {"every_steps": 2}, method: how | settings} | (job or {})
    context = context_of(folder, method, **keys)
    job, own = context.job, getattr(context.job, method)
    run = train_grpo if method == "grpo" else train_ppo
    return run(context, ModelSpec.of(job, model), ROWS, listed_rewards(job, method, own), own)


@contextmanager
def checked_trajectories():
    """Yield a list that gets each trajectory, with the largest gap of its log-probabilities.

    Each run of tokens with loss must be what the sampler drew after the very tokens before it.
    """
    found, drawn, collect, add = [], set(), RolloutCollector.collect, TokenPlayer.add_turn

    def adding(self, episode, sample):
        drawn.add((tuple(episode.token_ids), tuple(sample.ids)))
        add(self, episode, sample)

    def collecting(self, *given, **named):
        collected = collect(self, *given, **named)
        for each in collected.trajectories:
            ids, labels = each.labelled
            mask = [False, *(label >= 0 for label in labels), False]
            edges = [i for i in range(len(mask) - 1) if mask[i] != mask[i + 1]]
            turns = [*zip(edges[::2], edges[1::2], strict=True)]
            assert len(turns) == len(each.policy_versions)
            assert {(tuple(ids[:a]), tuple(labels[a:b])) for a, b in turns} <= drawn
            with torch.no_grad():
                own = score_rows(self.policy.model, [each.labelled], self.sampling.temperature)
            found.append((each, float((own.logprobs - torch.tensor(each.logprobs)).abs().max())))
        return collected

    with (
        patch.object(TokenPlayer, "add_turn", adding),
        patch.object(RolloutCollector, "collect", collecting),
    ):
        yield found


def without_times(rows):
    return [{name: x for name, x in row.items() if "time" not in name} for row in rows]
