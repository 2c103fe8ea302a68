"""The penalty for answers that come near the limit on their length."""

from statistics import fmean

import pytest
from trl.rewards import get_soft_overlong_punishment

from refine_core import InputError
from refine_core.config.training import Grpo
from refine_core.rollouts.overlong import overlong_penalty, penalized
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import Rollouts, WeightedRewards
from tests.helpers import lines, problems, refine, report, sets
from tests.training.tools import REWARDS, ending_often, grpo, ppo

HOW = Grpo(max_completion_length=10, soft_punish_cache=4)


@pytest.mark.parametrize(("given", "tokens"), [(4, 4), (0.4, 4), (1, 1), (10, 10)])
def test_it_is_trls(given, tokens):
    how = Grpo(max_completion_length=10, soft_punish_cache=given)
    expected = get_soft_overlong_punishment(10, tokens)([[0] * n for n in range(13)])
    assert [overlong_penalty(n, how) for n in range(13)] == pytest.approx(expected)


def test_it_gives_no_score_to_an_unscored_completion():
    reward = penalized(WeightedRewards([RewardSpec(function=f"{REWARDS}:only_odd")]), HOW)
    parts = reward.score(Rollouts(problems(2), ["a", "b"], [[1] * 8, [2] * 8])).parts
    assert [own["overlong_penalty"] for own in parts] == [-0.5, None]


def test_conflicts_are_refused():
    with pytest.raises(InputError, match=r"soft_punish_cache=11 is more than .* Lower it"):
        Grpo.parse({"max_completion_length": 10, "soft_punish_cache": 11}, "job")
    with pytest.raises(InputError, match="another `name`"):
        penalized(WeightedRewards([RewardSpec(function="accuracy", name="overlong_penalty")]), HOW)


@pytest.mark.parametrize("train", [grpo, ppo])
def test_it_is_logged_as_a_part_and_shortens_the_answers(tmp_path, train):
    settings = {"max_steps": 10, "batch_size": 16, "learning_rate": 5e-3, "soft_punish_cache": 8}
    train(tmp_path, "constant", job={"model": ending_often(tmp_path / "base")}, **settings)
    log = lines(tmp_path / train.__name__ / "metrics.jsonl")
    lengths = [line["completions/mean_length"] for line in log]
    assert [line["rewards/overlong_penalty/mean"] for line in log] == [-n / 8 for n in lengths]
    assert [line["reward"] for line in log] == [1 - n / 8 for n in lengths]
    assert log[-1]["eval_reward"] == 1 + log[-1]["eval_rewards/overlong_penalty/mean"]
    assert lengths[-1] < 0.8 * lengths[0]


def test_the_audits_reward_has_it(tmp_path):
    keys = [f"model={ending_often(tmp_path / 'base')}", f"grpo.rewards={REWARDS}:constant"]
    keys += ["grpo.max_completion_length=8", "grpo.soft_punish_cache=8", "grpo.max_steps=1"]
    keys += ["audit.temperature=1"]
    refine("run", "jobs/smoke/grpo.yaml", "--output", run := tmp_path / "run", *sets(*keys))
    tokens = [row["tokens"] for row in lines(run / "audit/responses.jsonl")]
    assert min(tokens) < 8
    expected = fmean(1 - min(8, n) / 8 for n in tokens)
    assert report(run / "audit")["metrics"]["reward"]["value"] == pytest.approx(expected)
