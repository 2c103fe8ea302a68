from itertools import product

import pytest

from refine_core.data.records import Problem
from refine_core.grading.trace import TAGS
from refine_core.methods.refine.reward import TraceReward
from refine_core.rollouts.rewards import Rollouts, total
from tests.helpers import trace

TAGS_ONLY = "<understanding><facts><plan>"
GIVING_UP = trace(
    **dict.fromkeys(TAGS, "") | {"think": TAGS_ONLY, "self_assessment": "Confidence: 0/10"}
)


def scored(text, gold, rules, six_blocks=True):
    reward = TraceReward(rules, six_blocks)
    scores = reward.score(Rollouts([Problem(0, "q", gold)], [text], [[]]))
    return total(scores.parts[0], reward.weights), scores


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (trace(), "4", 0.906667),
        (trace(), "5", 0.506667),
        (trace(self_assessment="I checked it."), "4", 0.604167),
        ("no idea", "4", -0.0625),
    ],
)
def test_the_methods_values(text, gold, expected):
    (paid, theirs), (_, ours) = (scored(text, gold, rules) for rules in ("upstream", "strict"))
    assert paid == pytest.approx(expected, abs=1e-6)
    assert ours.parts == theirs.parts
    assert not theirs.confidences


def test_only_upstream_pays_a_right_and_a_wrong_answer_alike_at_confidence_0():
    text = trace(think=f"By {TAGS_ONLY} it is 4.", self_assessment="Risky. Confidence: 0/10")
    assert [scored(text, gold, "upstream")[0] for gold in "45"] == [0.75, 0.75]
    assert [scored(text, gold, "strict")[0] for gold in "45"] == [1.5, 0.75]


def test_the_worst_right_answer_beats_the_best_wrong_one_also_outside_the_assessment():
    assessments = [None, "Fine.", *(f"Fine. Confidence: {score}/10" for score in range(11))]
    earned, weights = {"4": [], "5": []}, TraceReward("strict", True).weights
    for gold, assessment, think, plan, stray in product(
        earned, assessments, ["So.", f"By {TAGS_ONLY} it is 4."], ["", "Add."], ["", "Hello"]
    ):
        text = stray + trace(self_assessment=assessment, think=think, plan=plan)
        paid, scores = scored(text, gold, "strict")
        earned[gold] += [paid, total(scores.parts[0] | scores.confidences[0].other_parts, weights)]
    assert (max(earned["5"]), min(earned["4"])) == (0.75, 0.9375)


def test_giving_up_pays_only_upstream_and_is_counted_under_both_rules():
    results = {rules: scored(GIVING_UP, "4", rules) for rules in ("upstream", "strict")}
    assert (results["upstream"][0], results["strict"][0]) == (0.75, 0)
    assert [scores.means["give_up_rate"] for _, scores in results.values()] == [1, 1]
    assert scored(trace(), "5", "strict")[1].means["give_up_rate"] == 0


@pytest.mark.parametrize("answer", ["I do not know.", "No idea", "unknown", r"\boxed{}"])
def test_filled_blocks_with_no_answer_earn_nothing(answer):
    text = trace(final_answer=answer, self_assessment="Lost. Confidence: 0/10")
    assert scored(text, "4", "strict")[0] == 0


def test_only_upstream_takes_the_ten_of_the_confidence_for_the_answer():
    text = trace(final_answer="7")
    assert scored(text, "10", "upstream")[0] == pytest.approx(0.906667, abs=1e-6)
    assert scored(text, "10", "strict")[1].parts[0]["correctness"] == 0


def test_the_plain_baseline_is_paid_for_correctness_alone():
    assert [scored(trace(), gold, "strict", six_blocks=False)[0] for gold in "45"] == [1, 0]
