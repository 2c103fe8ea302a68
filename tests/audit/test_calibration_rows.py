"""A calibrator is fitted on rows that no stage trains on, and that the audit does not ask."""

from contextlib import suppress

import pytest

from refine_core.context import Context
from refine_core.errors import InputError
from refine_core.methods.registry import stages_of
from refine_core.runs.certified import certified_model
from refine_core.stages import audit, grpo, ppo, sft
from refine_core.stages.calibration import CalibrationRows
from refine_core.storage.workspace import Workspace
from tests.audit.certified import colour_rows
from tests.helpers import job_of, jsonl, refine, report, sets


class DividedError(Exception):
    """The stage has chosen its rows, and need not train."""


@pytest.fixture
def divide(tmp_path, monkeypatch):
    """The questions that a job's stages train on, that it calibrates on, and that it audits."""
    trained, made = set(), []

    def stop(*_, **__):
        raise DividedError

    def of_sft(items, *rest, hold_out=sft.hold_out):
        kept, held = hold_out(items, *rest)
        trained.update(each.source.last_question().question for each in kept)
        return kept, held

    def of_rl(place):
        return lambda *given: (trained.update(p.question for p in given[place]), stop())

    monkeypatch.setattr(sft, "hold_out", of_sft)
    monkeypatch.setattr(sft, "train_supervised", stop)
    monkeypatch.setattr(grpo, "GrpoSource", of_rl(3))
    monkeypatch.setattr(ppo, "PpoRun", of_rl(2))
    monkeypatch.setattr(Context, "model_of", lambda self, _: "tiny:causal")
    monkeypatch.setattr(
        audit, "CalibrationRows", lambda *x: made.append(CalibrationRows(*x)) or made[-1]
    )

    def divide(method, **keys):
        job = job_of(method, **keys)
        for stage in stages_of(job)[:-1]:
            (context := Context(job, Workspace.at(tmp_path / "run"), stage.name)).folder.mkdir(
                parents=True
            )
            with suppress(DividedError):
                stage.run(context)
        fitted = {row.question for row in made[-1].select(context)}
        audited = {row.question for row in audit.questions_of(made[-1].data.splits.eval)}
        assert trained and not fitted & (trained | audited)
        return fitted

    return divide


def rows(folder, name, *which, **more):
    made = [row | {"solution": row["gold"]} | more for row in colour_rows(*which)]
    return str(jsonl(folder / name, made))


@pytest.mark.parametrize("method", ["sft", "grpo", "ppo"])
@pytest.mark.parametrize(("limit", "count"), [(None, 18), (170, 27), (100, 32)])
def test_it_gets_the_held_out_rows_and_those_over_the_limit(divide, tmp_path, method, limit, count):
    data = {"train": rows(tmp_path, "a.jsonl", 0, 200), "max_train": limit}
    assert len(divide(method, data=data)) == count


def test_sft_holds_out_others_when_rows_are_too_long(divide, tmp_path):
    made = [row | {"solution": "x" * 90 * (i % 2)} for i, row in enumerate(colour_rows(0, 300))]
    data = {
        "train": str(jsonl(tmp_path / "a.jsonl", made)),
        "eval": rows(tmp_path, "b.jsonl", 300, 9),
    }
    assert len(divide("sft", data=data, sft={"max_length": 100, "overlong": "drop"})) == 15


def test_what_an_earlier_stage_trained_on_is_left_out(divide, tmp_path):
    data = {"train": rows(tmp_path, "a.jsonl", 0, 300), "eval": rows(tmp_path, "b.jsonl", 300, 9)}
    assert 5 < len(divide("grpo", data=data, sft={"data": rows(tmp_path, "c.jsonl", 0, 150)})) < 25


def test_a_generated_source_makes_more(divide):
    data = {
        "train": "builtin:arithmetic",
        "eval": "builtin:arithmetic",
        "max_train": 24,
        "max_eval": 50,
    }
    assert len(divide("refine", data=data, traces={"label": "probability"})) == 50


def test_the_users_scorer_gets_no_row_that_lacks_the_audits_columns(divide, tmp_path):
    (code := tmp_path / "task.py").write_text("def fits(completions, table, **_): ...")
    data = {
        "train": rows(tmp_path, "a.jsonl", 0, 200),
        "eval": rows(tmp_path, "b.jsonl", 300, 9, table="t"),
    }
    assert not divide("sft", data=data, scorer=f"{code}:fits")


@pytest.mark.parametrize(
    ("method", "keys", "said"),
    [
        ("sft", {"max_calibration": 5}, "a calibrator needs 10 rows"),
        ("sft", {"max_calibration": 0, "calibration_data": "a.jsonl"}, "give no calibration_data"),
        *(
            (name, {"max_calibration": 50}, "Remove it")
            for name in ("crystal", "refiner", "hindsight")
        ),
    ],
)
def test_settings_that_would_do_nothing_are_refused(method, keys, said):
    with pytest.raises(InputError, match=said):
        job_of(method, audit=keys)


def test_episodes_are_calibrated_and_no_gateway_is_promised(tmp_path):
    tools = "audit.tools=[jobs/laptop/tools.py:calculator]"
    refine(
        "run",
        "jobs/smoke/sft.yaml",
        "--output",
        tmp_path,
        *sets(tools, "audit.probes=[]", "audit.max_tokens=4"),
    )
    found = report(tmp_path / "audit")
    assert found["metrics"]["calibrated_brier"]["value"] < 0.01
    assert "token probabilities" in str(found["notes"])
    with pytest.raises(InputError, match="its audit used tools"):
        certified_model(str(tmp_path))
