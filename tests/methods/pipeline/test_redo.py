"""Which stages a change repeats. The stages are scripted; the check, runner and store are real."""

import pytest

from refine_core import GateError, InputError, load_job, run_job
from refine_core.audit.gates import Outcome
from refine_core.audit.report.schema import Report
from tests.helpers import jsonl
from tests.methods.pipeline.test_check import sums
from tests.methods.pipeline.test_settings import RL, RM, WARM
from tests.methods.pipeline.tools import written

STAGES = [WARM, RM | {"audit": {"gates": []}}, RL | {"rewards": [{"model": "stage:rm"}]}]
ALL = ["warm", "rm", "rm.audit", "rl", "audit"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    taken = []

    def launch(order, *_):
        taken.append(order.stage)
        Report("scripted", {}).write(tmp_path / "run" / order.stage)
        return {}, None

    def decide(workspace, stage, gates, _):
        return Report("scripted", {}, gates=[Outcome(gate, False, "it is low") for gate in gates])

    def run(*overrides, stages=STAGES, **options):
        taken.clear()
        run_job(load_job(written(tmp_path, *stages), overrides), **options)
        return taken

    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("refine_core.runs.runner.launch", launch)
    monkeypatch.setattr("refine_core.runs.runner.update_gates", decide)
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_graded", lambda *_: None)
    run.taken = taken
    return run


@pytest.mark.parametrize(
    ("change", "first", "repeated"),
    [
        ("seed=1", "warm", ALL),
        ("warm.learning_rate=1", "warm", ALL),
        ("warm.data.max_train=8", "warm", ALL),
        ("rm.model=stage:base", "rm", ALL[1:]),
        ("rm.audit.max_error=0.3", "rm.audit", ["rm.audit", "audit"]),
        ("rl.beta=0.1", "rl", ["rl", "audit"]),
        ("rl.tools=[jobs/laptop/tools.py:calculator]", "rl", ["rl", "audit"]),
        ("rl.kind=ppo", "rl", ["rl", "audit"]),
        ("data.max_eval=3", "audit", ["audit"]),
    ],
)
def test_a_change_keeps_the_stages_before_it(run, change, first, repeated):
    assert run() == ALL
    with pytest.raises(InputError, match=f"give --redo {first} to replace"):
        run(change)
    assert run(change, redo=first) == repeated
    assert run(change) == []


def test_how_a_result_is_reached_or_watched_is_no_change(run):
    run()
    assert run("warm.logging_steps=2", "rl.vllm_mode=server", "audit.batch_size=2") == []


def test_a_stage_that_is_added_at_the_end_repeats_only_the_audit(run):
    run()
    more = [*STAGES, WARM | {"name": "more"}]
    with pytest.raises(InputError, match=r"has the stage more in its place\n.*--redo more"):
        run(stages=more)
    assert run(stages=more, redo="more") == ["more", "audit"]


def test_a_stage_that_is_removed_is_not_deleted_unasked(run, tmp_path):
    run()
    with pytest.raises(InputError, match="The stage rl in"):
        run(stages=STAGES[:2])
    assert run(stages=STAGES[:2], redo="audit") == ["audit"]
    assert not (tmp_path / "run/rl").exists()


def test_an_audit_that_is_added_to_a_stage_repeats_no_training(run):
    run()
    with pytest.raises(InputError, match=r"warm\.audit is added"):
        run("warm.data.eval=builtin:arithmetic")
    assert run("warm.data.eval=builtin:arithmetic", redo="warm.audit") == ["warm.audit", "audit"]


def test_data_and_code_count_by_their_content(run, tmp_path):
    rows = jsonl(tmp_path / "a.jsonl", sums(0, 9))
    (code := tmp_path / "own.py").write_text("def right(completions, **_):\n    return [1]\n")
    scorer = f"rl.scorer={code}:right"
    run(f"rl.data={rows}", scorer, "rl.rewards=accuracy")
    moved = [f"rl.data={rows.rename(tmp_path / 'b.jsonl')}", scorer, "rl.rewards=accuracy"]
    assert run(*moved) == []
    code.write_text(code.read_text() + "# Changed\n")
    jsonl(tmp_path / "b.jsonl", sums(1, 9))
    with pytest.raises(InputError, match=r"(?s)of rl.data.train has changed.*of rl.scorer has"):
        run(*moved)


def test_a_failed_gate_of_a_stage_spares_those_after_it(run):
    with pytest.raises(GateError, match=r"rm\.audit: The gate ece<=0\.1 failed") as raised:
        run("rm.audit.gates=[ece<=0.1]")
    assert (run.taken, raised.value.stage) == (ALL[:3], "rm.audit")
    with pytest.raises(GateError):
        run("rm.audit.gates=[ece<=0.1]", stage="rl")
    assert run("rm.audit.gates=[ece<=0.1]", stage="rm") == []
    assert run() == ALL[3:]


def test_one_redo_replaces_every_audit_that_a_change_spoils(run):
    run()
    assert run("rm.audit.max_error=0.3", "rl.beta=0.1", redo="rl") == ALL[2:]


def test_an_audit_that_takes_rows_from_training_is_named_as_the_cause(run):
    run()
    with pytest.raises(InputError, match="was none, and is now a tenth, for an audit that has no"):
        run("warm.audit={}")
