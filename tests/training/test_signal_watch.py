"""A training in which no step had a signal ends with the cause, and exports nothing."""

import pytest

from refine_core import InputError
from refine_core.data.records import Problem
from tests.helpers import refine, sets
from tests.training.test_grpo import script_replies
from tests.training.test_resume import stop_after
from tests.training.test_reward_watch import steps_taken
from tests.training.tools import REWARDS, grpo, ppo

BOTH = pytest.mark.parametrize("train", [grpo, ppo])
SHORT = {"max_steps": 2, "max_completion_length": 2, "eval_size": 0}
SAVED = SHORT | {"job": {"checkpoint": {"every_steps": 2}}, "max_steps": 4}


@pytest.mark.parametrize(
    ("train", "settings", "cause"),
    [
        (grpo, {"reward": "constant"}, "reward was always 1. Use rewards"),
        (ppo, {"reward": "constant"}, "reward was always 1. Use rewards"),
        (ppo, {"reward": "constant", "batch_size": 1}, "reward was always 1"),
        (grpo, {"reward": "constant", "beta": 0.1, "loss_type": "rloo"}, "reward was always 1"),
        (grpo, {"reward": "constant", "max_refill_rounds": 2}, "in 48 completions"),
        (grpo, {"reward": "mean_id", "weight": 0}, "always 0.*check their weights"),
        (grpo, {"reward": "of_the_row"}, "differed between prompts"),
        (ppo, {"reward": "of_the_step"}, "differed between steps"),
        (grpo, {"reward": "first_only"}, "No prompt had two"),
        (grpo, {"reward": "mean_id", "temperature": 1e-6}, "identical. Raise grpo.temperature"),
        (ppo, {"rewards": "accuracy"}, "wrong, and .* cut off. Raise ppo.max_completion_length"),
        (
            grpo,
            {"reward": "mean_id", "mask_truncated_completions": True},
            "masked, as 100% were cut off. Raise grpo.max_completion_length, now 2",
        ),
    ],
)
def test_the_cause_is_named(tmp_path, train, settings, cause):
    with pytest.raises(InputError, match=f"no step had a signal.*{cause}"):
        train(tmp_path, **SHORT | settings)
    assert steps_taken(tmp_path, train.__name__) == 2


@pytest.mark.parametrize(
    ("gold", "cause"), [("4", "right. Train on harder"), ("5", "wrong. Check the golds")]
)
def test_answers_that_are_all_right_or_all_wrong(tmp_path, monkeypatch, gold, cause):
    script_replies(monkeypatch, ["4", "It is 4."] * 4)
    with pytest.raises(InputError, match=f"Every answer was {cause}"):
        grpo(tmp_path, rows=[Problem(0, "q", gold)], rewards="accuracy", **SHORT)


def test_copies_have_no_signal_even_if_a_noisy_reward_tells_them_apart(tmp_path, monkeypatch):
    script_replies(monkeypatch, ["4"] * 8)
    with pytest.raises(InputError, match="all identical"):
        grpo(tmp_path, "noise", **SHORT)


def test_ppo_learns_from_one_completion_a_step(tmp_path):
    assert ppo(tmp_path, "mean_id", batch_size=1, **SHORT)["steps"] == 2


def test_a_long_run_ends_early_and_at_the_same_step_after_a_resume(tmp_path, monkeypatch):
    settings = SAVED | {"max_steps": 1000, "batch_size": 32, "max_completion_length": 1}
    settings["job"] = {"checkpoint": {"every_steps": 8}}
    stop_after(monkeypatch, 9, grpo, tmp_path, "constant", **settings)
    with pytest.raises(InputError, match="in 640 completions"):
        grpo(tmp_path, "constant", **settings)
    assert steps_taken(tmp_path, "grpo") == 19


@BOTH
def test_one_signal_before_a_resume_is_enough(tmp_path, monkeypatch, train):
    stop_after(monkeypatch, 3, train, tmp_path, "only_in_step_1", **SAVED)
    assert train(tmp_path, "only_in_step_1", **SAVED)["steps"] == 4


@BOTH
def test_a_resume_is_no_way_around_it(tmp_path, monkeypatch, train):
    stop_after(monkeypatch, 3, train, tmp_path, "constant", **SAVED)
    for _ in range(2):
        with pytest.raises(InputError, match="in 32 completions"):
            train(tmp_path, "constant", **SAVED)


def test_without_the_requirement_it_is_a_warning(tmp_path, capsys):
    assert grpo(tmp_path, "constant", require_signal=False, **SAVED)["steps"] == 4
    assert "no step had a signal to learn from, in 32 completions" in capsys.readouterr().err


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_all_ranks_end_with_the_one_message(tmp_path, method):
    keys = sets(f"{method}.rewards={REWARDS}:constant", f"{method}.soft_punish_cache=0")
    job = [f"jobs/smoke/{method}.yaml", "--output", tmp_path, "--nproc", 2, *keys]
    assert refine("run", *job, code=2).stderr.count("no step had a signal") == 1
