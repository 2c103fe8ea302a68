"""A training whose rewards give no score ends with the cause, and exports nothing."""

import pytest
import torch

from refine_core import InputError, TransientError
from refine_core.methods.refine.reward import TraceReward
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import WeightedRewards
from refine_core.stages.grpo import train_grpo
from refine_core.stages.ppo import train_ppo
from tests.helpers import context_of, lines, problems, refine, sets
from tests.scripted_server import fault, reply
from tests.training.test_resume import stop_after
from tests.training.test_rewards import reward_model
from tests.training.tools import REWARDS

BOTH = pytest.mark.parametrize("method", ["grpo", "ppo"])


def train(folder, method, *rewards, steps=30, rows=11, reward=None, **settings):
    specs = [f"{REWARDS}:{own}" if isinstance(own, str) else own for own in rewards]
    settings |= {"max_steps": steps, "batch_size": 4, "max_completion_length": 2, "eval_size": 0}
    settings |= {"rewards": specs} if specs else {}
    context = context_of(folder, method, checkpoint={"every_steps": 2}, **{method: settings})
    job, how = context.job, getattr(context.job, method)
    given = (ModelSpec.of(job, job.model), problems(rows), reward or WeightedRewards(how.rewards))
    return (train_grpo if method == "grpo" else train_ppo)(context, *given, how)


def steps_taken(folder, method):
    assert not (folder / method / "model").exists()
    return len(lines(folder / method / "metrics.jsonl"))


@BOTH
@pytest.mark.parametrize(
    ("rewards", "steps", "taken"),
    [
        (["nan"], 30, 4),
        (["never"], 2, 2),
        (["digits", "nan"], 30, 4),
        (["digits", "nan"], 2, 2),
        (["until_step_2"], 30, 6),
    ],
    ids=str,
)
def test_a_reward_that_scores_nothing_ends_the_stage_early(tmp_path, method, rewards, steps, taken):
    with pytest.raises(InputError, match=f"reward {rewards[-1]} has scored no .* only None or NaN"):
        train(tmp_path, method, *rewards, steps=steps)
    assert steps_taken(tmp_path, method) == taken


@BOTH
@pytest.mark.parametrize(
    ("rewards", "steps"), [(["nan"], 30), (["digits", "nan"], 30), (["nan"], 3)]
)
def test_the_count_goes_on_after_a_resume(tmp_path, monkeypatch, method, rewards, steps):
    settings = {"steps": steps, "logging_steps": 1 if steps > 3 else 3}
    stop_after(monkeypatch, 3, train, tmp_path, method, *rewards, **settings)
    with pytest.raises(InputError, match=f"scored no completion in {min(5, steps)} steps"):
        train(tmp_path, method, *rewards, **settings)
    assert steps_taken(tmp_path, method) == (4 if steps > 3 else 1)
    assert (tmp_path / method / "checkpoints/step-2/manifest.json").exists()


@BOTH
def test_what_was_scored_before_a_resume_counts(tmp_path, monkeypatch, method):
    stop_after(monkeypatch, 3, train, tmp_path, method, "until_step_2", steps=4, logging_steps=3)
    assert train(tmp_path, method, "until_step_2", steps=4, logging_steps=3)["steps"] == 4


@BOTH
def test_rewards_that_seldom_apply_are_no_fault(tmp_path, capsys, method):
    rewards = ("digits", "one_row", "when_right", "never", "at_the_end")
    assert train(tmp_path, method, *rewards, steps=7, rows=500)["steps"] == 7
    said = capsys.readouterr().err
    assert [name for name in rewards if f"{name} applied to no" in said] == [*rewards[1:4]]


def test_a_reward_for_rows_that_never_came_up_trains_nothing(tmp_path):
    with pytest.raises(InputError, match=r"no completion of any step.*raise grpo\.max_steps"):
        train(tmp_path, "grpo", "one_row", steps=7, rows=500)
    assert steps_taken(tmp_path, "grpo") == 7


def test_a_judge_without_ratings_is_named_and_one_that_is_away_may_come_back(tmp_path, server):
    judge = {"judge": {"model": "j", "url": server.url, "retries": 0}}
    server.script = lambda _: reply("Let me think", "length")
    with pytest.raises(InputError, match=r"reward judge has scored no.*Raise its max_tokens"):
        train(tmp_path, "grpo", "digits", judge, rows=500)
    assert len(server.requests) < 100
    server.script = lambda _: fault(503)
    with pytest.raises(TransientError):
        train(tmp_path, "grpo", "digits", judge, rows=500)
    server.script = lambda _: reply("7")
    assert train(tmp_path, "grpo", "digits", judge, rows=500, steps=6)["steps"] == 6


def test_a_reward_model_that_gives_nan_is_named(tmp_path):
    model = reward_model(tmp_path / "model", tiny.CHATML, max_position_embeddings=999)
    torch.nn.init.constant_(model.score.weight, torch.nan)
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(InputError, match=r"reward model has scored no.*the model gives NaN"):
        train(tmp_path, "grpo", {"model": str(tmp_path / "model")})


def test_a_methods_own_reward_is_watched_too(tmp_path):
    with pytest.raises(InputError, match=r"reward correctness has scored no.*job's `scorer`"):
        train(tmp_path, "grpo", reward=TraceReward("strict", True, f"{REWARDS}:never"))


@pytest.mark.real
@pytest.mark.exhaustive
@BOTH
def test_all_ranks_end_with_the_one_message(tmp_path, method):
    keys = sets(f"{method}.rewards=[accuracy, '{REWARDS}:nan']", f"{method}.max_steps=30")
    job = [f"jobs/smoke/{method}.yaml", "--output", tmp_path, "--nproc", 2, *keys]
    assert "reward nan has scored no completion in 5 steps" in refine("run", *job, code=2).stderr
