"""A short form of `python -m eval.coverage`, and the rules that it rests on."""

import numpy as np
import pytest

from eval import coverage, fitted_guarantee
from refine_core.audit.stats import abstention, calibration, intervals


@pytest.mark.parametrize(
    ("accuracy", "style", "samples"), [(0.2, "sharp", 1), (0.8, "overconfident", 10)]
)
def test_intervals_cover_the_truth_and_the_guarantee_holds(accuracy, style, samples):
    held = coverage.simulate(accuracy, style, samples, problems=200, repeats=1000)
    for name in ("accuracy", "auroc", "brier"):
        assert 0.925 <= held[name] <= 0.975, name
        assert held[f"{name} difference"] >= 0.925, name
    assert min(held["ece"], held["ece difference"]) >= 0.925
    assert held["guarantee"] >= 0.95


def test_the_simulations_truth_is_what_a_huge_sample_gives():
    world, rng = coverage.World.of(0.35, "overconfident"), np.random.default_rng(0)
    drawn = world.draw(rng.integers(len(world.chance_KCS), size=200_000), 1, rng)
    found = {name: each.metric.value for name, each in coverage.estimates(*drawn).items()}
    assert found == pytest.approx(world.truth(), abs=0.004)


def test_a_calibrated_models_ece_is_biased_but_its_interval_reaches_zero():
    mean, reached = coverage.ece_when_calibrated(200, 200)
    assert mean > 0.04
    assert reached >= 0.95


def test_a_constant_confidence_has_an_auroc_with_width():
    found = calibration.auroc(np.full(200, 0.5), np.arange(200) % 2.0, np.arange(200)).metric
    assert found.low < found.value == 0.5 < found.high


def threshold(*groups, samples=1):
    """Each group is a confidence, and how many problems with it are right and wrong."""
    cases = [(p, c) for p, right, wrong in groups for c in [1] * right + [0] * wrong]
    p, c = np.array(cases, dtype=float).repeat(samples, axis=0).T
    return abstention.safe_threshold(p, c, np.arange(len(cases)).repeat(samples), 0.1)


def test_the_lowest_threshold_with_enough_evidence_is_chosen():
    assert threshold((0.9, 100, 0), (0.7, 100, 5), (0.3, 50, 50)) == 0.7
    assert threshold((1.0, 3, 0), (0.8, 200, 2), (np.nan, 0, 90)) == 0.8
    # 0.9 ** 52 is the first power below 0.05 / 11.
    assert (threshold((1.0, 52, 0), (0.9, 0, 50)), threshold((1.0, 51, 0), (0.9, 0, 50))) == (
        1,
        None,
    )


def test_a_low_error_on_few_problems_guarantees_nothing_however_often_they_are_sampled():
    assert threshold((0.9, 20, 0), samples=50) is None
    assert threshold((0.9, 93, 7)) is None


def test_risk_and_coverage_count_answers_without_a_confidence_as_not_kept():
    p, c = np.array([0.9, 0.9, 0.2, np.nan]), np.array([1.0, 0, 0, 1])
    curve = abstention.risk_coverage(p, c, np.arange(4))
    assert [(x.threshold, x.coverage, x.risk) for x in curve] == [
        (0.9, 0.5, 0.5),
        (0.2, 0.75, 2 / 3),
    ]


@pytest.mark.parametrize(("fixed", "is_clear"), [(0, False), (5, False), (6, True)])
def test_a_paired_difference_agrees_with_the_sign_test_on_few_changes(fixed, is_clear):
    problem = np.arange(200)
    a, b = (intervals.share(1.0 * (problem < right), problem) for right in (100, 100 + fixed))
    found = intervals.difference(a, b)
    assert (found.low > 0, found.low < found.high) == (is_clear, True)


def test_a_slip_among_many_samples_does_not_raise_the_lower_bound():
    problem = np.arange(30).repeat(10)
    lows = [intervals.share(1.0 * (np.arange(300) >= n), problem).metric.low for n in range(12)]
    assert lows == sorted(lows, reverse=True)


def test_a_strong_models_few_hopeless_problems_are_allowed_for():
    rng, problem = np.random.default_rng(0), np.arange(30).repeat(10)
    draws = ((rng.random(30) > 0.05)[problem] & (rng.random(300) > 0.01) for _ in range(500))
    found = [intervals.share(1.0 * right, problem).metric for right in draws]
    assert np.mean([m.low <= 0.95 * 0.99 <= m.high for m in found]) > 0.93


def test_the_guarantee_holds_with_a_fitted_calibrator_where_an_untested_threshold_fails():
    held = fitted_guarantee.simulate(0.5, "200 easier rows", problems=300, repeats=60)
    assert held["a threshold is found"] > 0.3
    assert held["an untested one holds"] < 0.9 < held["guarantee"]
