"""REFINER's tasks on their public data."""

import pytest

from refine_core.config.job import Source
from refine_core.data.sources import load_training
from refine_core.methods.refiner.tasks import logic, math, norms
from tests.methods.refiner.tools import LOGIC, MATH, NORMS

pytestmark = pytest.mark.real
WRONG_IN_MAWPS = [83, 122, 287, 402, 597, 767, 1119, 1361, 1437, 1822, 1849, 1914, 2368]


def load(path, verifier):
    return load_training(Source(path=str(path)), verifier.read, 0)


@pytest.mark.parametrize(
    ("name", "verifier", "rows", "wrong"),
    [
        ("mawps/train.csv", MATH, 3138, WRONG_IN_MAWPS),
        ("svamp/dev.csv", MATH, 750, []),
        ("svamp/SVAMP.json", MATH, 712, []),
        ("snlr/srn_train.json", LOGIC, 1000, []),
        ("snlr/srn_test.json", LOGIC, 500, []),
    ],
)
def test_gold_steps_parse_and_give_their_answers(data, name, verifier, rows, wrong):
    problems = load(data / name, verifier)
    assert len(problems) == rows
    assert [p.id for p in problems if not verifier.is_right(p, p.steps)] == wrong


def test_svamp_is_shown_with_its_own_slots(data):
    assert all(
        MATH.show(p.question) == p.columns["Question"] for p in load(data / "svamp/dev.csv", MATH)
    )


@pytest.mark.parametrize(
    ("name", "verifier", "task", "edits"),
    [
        ("svamp/dev.csv", MATH, math.Math(), lambda _, steps: math.edits(steps, 2)),
        ("snlr/srn_train.json", LOGIC, logic.Logic(), logic.edits),
        ("moral_stories/actor_test.json", NORMS, norms.Norms(), norms.edits),
    ],
)
def test_the_oracle_names_what_each_edit_did(data, name, verifier, task, edits):
    found = [
        (p.steps, task.write(edited), [*verifier.oracle(p, task.write(edited)).mistakes], made)
        for p in load(data / name, verifier)
        for edited, made in edits(p.question, task.parse(p.question, p.steps))
    ]
    assert len(found) > 3000
    assert [each for each in found if each[2] != each[3]] == []
