import math

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from refine_core.audit.abstaining.calibrator import Calibrator, features, token_features
from refine_core.audit.stats import abstention


def row(doubt, stated=None, truncated=False):
    return features(stated, truncated, token_features([("It is ", -0.1), ("42", -doubt)]))


def test_it_recovers_the_true_chance_from_token_probabilities_alone():
    rng = np.random.default_rng(0)
    doubts = np.exp(rng.normal(-1, 1.5, 3000))
    chance = scipy.special.expit(-2 - 2 * np.log(doubts + 0.01))
    fitted = Calibrator.fit([*map(row, doubts)], rng.random(3000) < chance)
    assert np.abs([fitted.confidence(row(x)) for x in doubts] - chance).mean() < 0.02


def test_it_corrects_a_stated_confidence_that_is_too_high():
    cases = [(1.0, i < 70) for i in range(100)] + [(0.8, i < 20) for i in range(100)]
    fitted = Calibrator.fit([features(p, False, {}) for p, _ in cases], [c for _, c in cases])
    found = [fitted.confidence(features(p, False, {})) for p in (1.0, 0.8)]
    assert found == pytest.approx([0.7, 0.2], abs=0.03)


@pytest.mark.parametrize("verdict", [True, False])
def test_rows_of_one_verdict_give_no_certainty(verdict):
    fitted = Calibrator.fit([row(0.1)] * 10, [verdict] * 10)
    assert 0.9 < abs(fitted.confidence(row(0.1)) - (not verdict)) < 0.999


def test_what_the_rows_never_showed_lowers_the_confidence():
    fitted = Calibrator.fit([row(0.1)] * 20, [True] * 18 + [False] * 2)
    assert fitted.confidence(row(0.1)) > 0.85
    assert fitted.confidence(row(0.1, truncated=True)) < 0.5
    assert fitted.confidence(row(5.0)) < 0.5


@given(st.lists(st.tuples(st.text(max_size=4), st.floats(-1e4, 1e-6)), max_size=8))
def test_any_tokens_get_a_chance(logprobs):
    fitted = Calibrator.fit([row(0.1), row(2.0)], [True, False])
    assert 0 <= fitted.confidence(features(None, False, token_features(logprobs))) <= 1


def test_only_digits_count_as_digits_and_no_self_assessment_counts():
    answer = [("So", -1.0), (" 4", -0.2), ("2", -0.3), ("\n", 0.0)]
    found = token_features(answer)
    assert found["digits"] == pytest.approx(math.log(0.51))
    assert found["worst_token"] == pytest.approx(math.log(1.01))
    assert token_features([*answer, ("<self", -1.0), ("_assessment>", -1.0), ("9", -0.7)]) == found
    assert token_features([*answer, ("Confidence:", -1.0), (" 9", -0.7), ("/10", -0.1)]) == found


def answers(*groups):
    """Each group is a confidence, and how many problems with it are right and wrong."""
    cases = [(p, c) for p, right, wrong in groups for c in [1] * right + [0] * wrong]
    return (*np.array(cases, dtype=float).T, np.arange(len(cases)))


def certified(found, max_error=0.1):
    return abstention.safe_threshold(*found, max_error, abstention.calibrated_thresholds(max_error))


def test_no_answer_that_is_more_likely_wrong_is_given_for_an_error_of_a_tenth():
    assert certified(answers((0.995, 500, 0), (0.55, 6, 4), (0.4, 4, 6))) == 0.5
    assert certified(answers((0.9995, 900, 0), (0.995, 90, 9)), 0.01) == 0.999


def test_the_advice_would_give_a_threshold():
    few = answers((0.96, 38, 2), (0.2, 2, 8))
    assert certified(few) is None
    times = math.ceil(abstention.problems_needed(*few, 0.1) / 50)
    assert certified(answers((0.96, 38 * times, 2 * times), (0.2, 2 * times, 8 * times))) == 0.95
    assert certified(answers((0.96, 19 * times, times))) is None
    assert abstention.error_within_reach(*few, 0.1) == 0.25
    assert (certified(few, 0.2), certified(few, 0.25)) == (None, 0.9375)


def test_no_count_of_problems_is_advised_for_a_model_that_errs_too_often():
    assert abstention.problems_needed(*answers((0.96, 85, 15)), 0.1) is None
    assert abstention.problems_needed(*answers((0.2, 0, 100)), 0.1) is None
