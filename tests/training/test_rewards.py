import pytest

from refine_core import InputError, RefineError
from refine_core.data.records import Problem
from refine_core.training.rewards import Rollouts, WeightedRewards, total
from refine_core.training.settings import RewardSpec
from tests.training.tools import REWARDS

PROBLEMS = [Problem(i, "q", "4", columns={"level": i}) for i in range(3)]
ROLLOUTS = Rollouts(PROBLEMS, ["<think>hm</think>4", "", "5"], [[1], [], [2]])


def rewards(*functions, weight=1):
    return WeightedRewards([RewardSpec(function=name, weight=weight) for name in functions])


def test_built_in_file_and_module_rewards_add_up_in_order():
    reward = rewards("accuracy", f"{REWARDS}:level", "trl.rewards:think_format_reward", weight=2)
    scores = reward.score(ROLLOUTS)
    assert [list(parts.values()) for parts in scores.parts] == [[1, None, 1], [0, 1, 0], [0, 2, 0]]
    assert [total(parts, reward.weights) for parts in scores.parts] == [4, 2, 4]
    assert scores.means == {"custom/seen": 3}


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["acuracy"], "Did you mean 'accuracy'"),
        (["missing.py:f"], "does not exist"),
        (["no_such_module:f"], "No module named"),
        ([f"{REWARDS}:digit"], "Did you mean 'digits'"),
        ([f"{REWARDS}:no_kwargs"], r"\*\*kwargs"),
        (["accuracy", "accuracy"], "two rewards named"),
    ],
)
def test_a_reward_that_cannot_load_is_named(functions, message):
    with pytest.raises(InputError, match=message):
        rewards(*functions)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_few", r"returned \[1.0\] for 3 completions"),
        ("failing", r"ZeroDivisionError.*rewards_for_tests.py, line \d+"),
    ],
)
def test_a_reward_that_misbehaves_stops_the_run(name, message):
    with pytest.raises(RefineError, match=message):
        rewards(f"{REWARDS}:{name}").score(ROLLOUTS)
