from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import log

from refine_core.methods.crystal.formulas import Blocks, Rule, Shape, combine, reward

FOUR = log([[0.9, 0.05, 0.05], [0.1, 0.6, 0.3], [0.1, 0.7, 0.2], [0.2, 0.6, 0.2]]).tolist()


@pytest.mark.parametrize(
    ("informed", "bare", "expected"),
    [
        ([2, 0.5, -1], [0.5, 1, 0], 0.683633),
        ([0, 1, 0], [3, 1, 0], -0.862811),
        ([9, 0, 0], [5, 0, 0], 0.000045),
    ],
)
def test_the_reward(informed, bare, expected):
    assert reward(informed, bare, 0) == pytest.approx(expected, abs=1e-6)


def test_every_shape():
    """The gold's probability is 0.785597 with the statement, and 0.307196 without."""
    found = {shape: reward([2, 0.5, -1], [0.5, 1, 0], 0, shape) for shape in get_args(Shape)}
    expected = {"tanh_margin": 0.683633, "sign_margin": 1, "score": 2, "score_gain": 1.5}
    expected |= {"probability": 0.785597, "probability_gain": 0.478401}
    expected |= {"tanh_probability": 0.224945, "sign_probability": 1}
    assert found == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("rule", "totals", "choice", "probability", "statement"),
    [
        ("max", [0.9, 0.7, 0.3], 0, 0.9, 0),
        ("moe", [0.325, 0.4875, 0.1875], 1, 0.4875, 2),
        ("poe", [0.205977, 0.335037, 0.156508], 1, 0.480325, 2),
        ("majority", [1, 3, 0], 1, 0.75, 2),
    ],
)
def test_the_ways_to_combine(rule, totals, choice, probability, statement):
    found = combine(FOUR, rule)
    assert [*found.totals, found.probability] == pytest.approx([*totals, probability], abs=1e-5)
    assert (found.choice, found.statement) == (choice, statement)


@pytest.mark.parametrize("rule", get_args(Rule))
def test_a_tie_goes_to_the_first_choice(rule):
    assert combine([[0, 3, 1], [0, 1, 3]], rule).choice == 1


def test_the_papers_schedule():
    blocks = Blocks(500, 500)
    assert [*map(blocks.is_first, (0, 499, 1000, 500, 999))] == [True] * 3 + [False] * 2
    assert sum(map(blocks.is_first, range(31_250))) == 15_750
    assert blocks.ends(1200) == {500, 1000, 1200}


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 40))
def test_any_run_has_both_modes_and_each_reads_on_where_it_stopped(first, second, steps):
    blocks = Blocks(first, second).within(steps)
    for mode in (True, False):
        places = [blocks.earlier_alike(s) for s in range(steps) if blocks.is_first(s) == mode]
        assert places == list(range(len(places))) != []
