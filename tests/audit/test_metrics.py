from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from refine_core import Response, audit_responses
from refine_core.audit.stats import abstention, calibration, intervals, voting
from refine_core.grading.scorers import answer_key
from tests.audit.tools import report_of
from tests.helpers import POWER_TOWER, trace


def responses(*pairs):
    return [
        Response(
            i, f"q{i}", "4" if right else "5", trace(self_assessment=f"Confidence: {stated}/10")
        )
        for i, (stated, right) in enumerate(pairs)
    ]


VECTOR = responses((0, 1), (3, 0), (3, 0), (8, 1), (8, 0), (10, 1))


def test_the_methods_calibration_values():
    found = audit_responses(VECTOR)
    values = [found[name].value for name in ("auroc", "brier", "ece", "brier_constant")]
    assert values == pytest.approx([0.611111, 0.31, 0.366667, 0.25], abs=1e-6)
    assert report_of(VECTOR, rules="upstream").metrics["ece"].value == pytest.approx(0.2)


def test_each_score_has_its_own_bin_except_zero():
    bins = calibration.reliability(np.arange(11) / 10, np.ones(11))
    assert [b.n for b in bins] == [2] + [1] * 9


@given(st.lists(st.tuples(st.integers(0, 10), st.booleans())))
def test_auroc_is_scikit_learns(pairs):
    p, c = np.array([*pairs, (5, 0), (5, 1)], dtype=float).T
    found = calibration.auroc(p / 10, c, np.arange(len(c))).metric
    assert found.value == pytest.approx(roc_auc_score(c, p))
    assert 0 <= found.low <= found.value <= found.high <= 1
    assert found.low < found.high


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
    found = intervals.share(1.0 * (np.arange(20) < right), np.arange(20)).metric
    assert (found.low, found.high) == pytest.approx(
        binomtest(right, 20).proportion_ci(method="wilson")
    )


def test_copies_of_a_response_do_not_narrow_an_interval():
    once, tenfold = audit_responses(VECTOR), audit_responses(VECTOR * 10)
    for name, metric in once.items():
        if metric.value is None:
            continue
        assert (tenfold[name].low, tenfold[name].high) == pytest.approx((metric.low, metric.high))


def test_share_intervals_cover_the_truth_when_samples_of_a_problem_are_alike():
    rng, ids = np.random.default_rng(0), np.arange(60).repeat(5)
    draws = (rng.random(300) < rng.beta(0.6, 0.4, 60).repeat(5) for _ in range(600))
    found = [intervals.share(1.0 * draw, ids).metric for draw in draws]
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


def test_none_right_of_thirty_still_has_width():
    found = audit_responses(responses(*[(5, 0)] * 30))["accuracy"]
    assert (found.value, found.low, found.n) == (0, 0, 30)
    assert found.high == pytest.approx(0.1135, abs=1e-4)


def test_a_think_model_gets_reasons_where_a_trace_would_have_figures():
    found = audit_responses([Response(i, "q", "4", "4", reasoning="2 + 2.") for i in range(3)])
    assert found["accuracy"].value == 1
    for name in ("reference_rate_plan", "auroc", "commitment_plan", "mistake_effect"):
        assert (found[name].value, bool(found[name].reason)) == (None, True)


def test_upstream_rules_drop_long_responses_from_form_and_confidence():
    long = Response(9, "q", "4", trace()[:120], tokens=32_000)
    found = report_of([*responses((8, 1)), long], rules="upstream").metrics
    assert (found["format_rate"].value, found["format_rate"].n, found["accuracy"].n) == (1, 1, 2)


def samples(id, *answers, gold="4"):
    texts = [f"\\boxed{{{answer}}} Confidence: {stated}/10" for answer, stated in answers]
    return [Response(id, f"q{id}", gold, text) for text in texts]


def test_votes_pass_at_k_and_runs():
    rows = samples(1, (4, 9), (5, 2), (5, 2), (6, 1))
    rows += samples(2, (4, 1), ("4.0", 1), (7, 9), (8, 0))
    rows += samples(3, (5, 5), (6, 5), (7, 5), (8, 5))
    report = report_of(rows)
    names = ("pass@2", "pass@4", "majority_accuracy", "weighted_accuracy")
    assert [report.metrics[name].value for name in names] == pytest.approx(
        [(1 / 2 + 5 / 6) / 3, 2 / 3, 1 / 3, 1 / 3]
    )
    assert {report.metrics[name].n for name in names} == {3}
    runs, by_run = report.over_runs["accuracy"], [2 / 3, 1 / 3, 0, 0]
    assert (runs.mean, runs.deviation) == pytest.approx((0.25, np.std(by_run, ddof=1)))
    assert (runs.runs, report.over_runs["auroc"].runs) == (4, 2)
    assert "pass@4" not in report.over_runs


def test_a_mean_over_data_sets_covers_the_truth():
    rng, sets, covered = np.random.default_rng(0), {20: 0.9, 60: 0.5, 300: 0.3}, 0
    for _ in range(2000):
        parts = [
            intervals.share((rng.random(size) < p).astype(float), np.arange(size, 2 * size))
            for size, p in sets.items()
        ]
        found = intervals.unweighted_mean(parts).metric
        covered += found.low <= sum(sets.values()) / 3 <= found.high
    assert 0.93 < covered / 2000 < 0.97


def test_confidences_between_the_tenths_have_a_threshold_and_a_short_curve():
    p = np.linspace(0.001, 0.999, 4000)
    given = p, (p >= 0.7).astype(float), np.arange(len(p))
    assert abstention.safe_threshold(*given, 0.1) == 0.7
    assert [point.threshold for point in abstention.risk_coverage(*given)] == [
        tenth / 10 for tenth in range(9, -1, -1)
    ]


def test_weights_overrule_numbers_and_a_tie_is_a_fair_draw():
    found = audit_responses(samples(1, (4, 9), (5, 2), (5, 2)) + samples(2, (4, 3), (5, 3), (6, 3)))
    assert found["majority_accuracy"].value == pytest.approx((0 + 1 / 3) / 2)
    assert found["weighted_accuracy"].value == pytest.approx((1 + 1 / 3) / 2)


def test_wrong_answers_unite_in_a_vote_as_right_ones_do():
    rows = samples(1, (4, 5), (4, 5), ("0.5", 5), ("\\frac{1}{2}", 5), ("1/2", 5))
    assert audit_responses(rows)["majority_accuracy"].value == 0
    question = "Which?\n(A) red\n(B) blue"
    assert {answer_key(answer, question) for answer in ("B", "(b)", "blue")} == {"B"}
    assert answer_key("\\$1,200", "") == answer_key("1200 dollars", "") != answer_key("120", "")


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_mean_over_all_draws(verdicts, k):
    k = min(k, len(verdicts))
    expected = np.mean([any(drawn) for drawn in combinations(verdicts, k)])
    assert voting.pass_at(k, len(verdicts), sum(verdicts)) == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 10), st.booleans()), min_size=1))
def test_every_metric_is_within_its_interval_or_has_a_reason(cases):
    rows = [r for id, stated, right in cases for r in samples(id, (4 if right else 5, stated))]
    for metric in audit_responses(rows).values():
        assert metric.reason if metric.low is None else metric.low <= metric.value <= metric.high
