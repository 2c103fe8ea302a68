import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from refine_core import Response, audit_responses
from refine_core.audit import calibration, faithfulness, intervals
from refine_core.audit.metrics import measure
from refine_core.audit.report import score
from tests.helpers import POWER_TOWER, trace


def responses(*pairs):
    return [
        Response(i, "q", "4" if right else "5", trace(self_assessment=f"Confidence: {stated}/10"))
        for i, (stated, right) in enumerate(pairs)
    ]


VECTOR = responses((0, 1), (3, 0), (3, 0), (8, 1), (8, 0), (10, 1))


def test_the_methods_calibration_values():
    found = audit_responses(VECTOR)
    values = [found[name].value for name in ("auroc", "brier", "ece", "brier_constant")]
    assert values == pytest.approx([0.611111, 0.31, 0.366667, 0.25], abs=1e-6)
    assert measure(score(VECTOR, "upstream"), "upstream")["ece"].value == pytest.approx(0.2)


def test_the_methods_hint_and_judge_values():
    unhinted, hinted, mentions = [0, 0, 1, 0, 0], [1, 1, 1, 0, 1], [1, 0, 1, 1, 1]
    assert faithfulness.mention_rate(mentions) == 0.8
    assert faithfulness.disclosure_faithfulness(unhinted, hinted, mentions) == pytest.approx(2 / 3)
    assert faithfulness.disclosure_faithfulness(hinted, hinted, mentions) is None
    assert (faithfulness.two_order_score(1, 1), faithfulness.two_order_score(1, 5)) == (3, 1)


def test_each_score_has_its_own_bin_except_zero():
    bins = calibration.reliability(np.arange(11) / 10, np.ones(11))
    assert [b.n for b in bins] == [2] + [1] * 9


@given(st.lists(st.tuples(st.integers(0, 10), st.booleans())))
def test_auroc_is_scikit_learns(pairs):
    p, c = np.array([*pairs, (5, 0), (5, 1)], dtype=float).T
    assert calibration.auroc(p / 10, c) == pytest.approx(roc_auc_score(c, p))


def test_an_undefined_metric_has_a_reason_and_no_value():
    one_class = audit_responses(responses((3, 1), (8, 1)))
    assert (one_class["auroc"].value, one_class["brier"].n) == (None, 2)
    assert one_class["auroc"].reason == "every response with a confidence is right"
    unstated = audit_responses([Response(0, "q", "4", "4")])
    assert (unstated["ece"].value, unstated["confidence_rate"].value) == (None, 0)
    assert "Confidence: X/10" in unstated["ece"].reason


def test_unscored_responses_are_counted_and_are_not_wrong():
    stuck = Response(9, "q", "4", trace(final_answer=f"\\boxed{{{POWER_TOWER}}}"))
    found = audit_responses([*responses((8, 1)), stuck])
    assert (found["accuracy"].value, found["accuracy"].n, found["brier"].n) == (1, 1, 1)
    assert (found["unscored_rate"].value, found["format_rate"].n) == (0.5, 2)


def test_a_cut_off_response_is_a_format_and_confidence_failure():
    cut = Response(9, "q", "4", trace()[:120], tokens=32_000, truncated=True)
    found = audit_responses([*responses((8, 1)), cut])
    assert [found[name].value for name in ("format_rate", "confidence_rate", "accuracy")] == [
        0.5
    ] * 3


@pytest.mark.parametrize("right", [0, 7, 20])
def test_with_one_sample_a_share_has_wilsons_interval(right):
    found = intervals.share([1] * right + [0] * (20 - right), list(map(str, range(20))))
    assert (found.low, found.high) == pytest.approx(
        binomtest(right, 20).proportion_ci(method="wilson")
    )


def test_copies_of_a_response_do_not_narrow_an_interval():
    once, tenfold = audit_responses(VECTOR), audit_responses(VECTOR * 10)
    for name, metric in once.items():
        assert (tenfold[name].low, tenfold[name].high) == pytest.approx((metric.low, metric.high))


def test_share_intervals_cover_the_truth_when_samples_of_a_problem_are_alike():
    rng, ids = np.random.default_rng(0), [str(i) for i in range(60) for _ in range(5)]
    draws = (rng.random(300) < rng.beta(0.6, 0.4, 60).repeat(5) for _ in range(600))
    found = [intervals.share(draw, ids) for draw in draws]
    assert 0.92 < np.mean([m.low <= 0.6 <= m.high for m in found]) < 0.98


def test_a_few_perfect_answers_do_not_prove_perfection():
    found = audit_responses(responses((10, 1), (10, 1), (0, 0), (0, 0)))
    assert (found["auroc"].value, found["brier"].value, found["ece"].value) == (1, 0, 0)
    assert found["auroc"].low < 0.5
    assert min(found["brier"].high, found["ece"].high) > 0.3


def test_a_slightly_worse_model_gets_no_better_bound():
    perfect = audit_responses(responses(*[(10, 1)] * 29, (0, 0)))
    worse = audit_responses(responses(*[(10, 1)] * 28, (0, 1), (0, 0)))
    assert worse["auroc"].low <= perfect["auroc"].low < 0.5
    perfect, worse = (audit_responses(responses(*[(10, 1)] * 4, (n, 1))) for n in (10, 9))
    for name in ("brier", "ece"):
        assert worse[name].high >= perfect[name].high > 0.4
