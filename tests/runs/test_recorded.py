"""A stage reads what the run recorded, or stops."""

import json

import pytest

from refine_core import GateError, InputError, load_job, run_job
from refine_core.methods.registry import own_methods, stages_of
from refine_core.runs import runner
from refine_core.runs.checks.preflight import check_inputs
from refine_core.runs.record import RunRecord
from refine_core.storage import recorded
from tests.helpers import ROOT, jsonl, lines


def rows(word):
    return [{"question": f"{word} {n}?", "gold": "7", "response": "7"} for n in range(8)]


def test_an_evaluation_file_that_is_replaced_during_training_is_not_audited(tmp_path, monkeypatch):
    file, run = jsonl(tmp_path / "eval.jsonl", rows("Hard")), tmp_path / "run"
    keys = [f"output={run}", f"data.eval={file}", "sft.max_steps=1", "audit.baselines=[]"]
    job = load_job(ROOT / "jobs/smoke/sft.yaml", [*keys, "audit.gates=accuracy>=0.9"])
    launch = runner.launch

    def launch_and_replace(order, *rest):
        ended = launch(order, *rest)
        jsonl(file, rows("Easy"))
        return ended

    monkeypatch.setattr(runner, "launch", launch_and_replace)
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)
    for message in ("this stage has not used it", "--redo audit"):
        with pytest.raises(InputError, match=f"content of data.eval has changed.*{message}"):
            run_job(job)
        assert not (run / "audit/report.json").exists()
    trained = json.loads((run / "run.json").read_text())["stages"]["sft"]
    with pytest.raises(GateError):
        run_job(job, redo="audit")
    assert json.loads((run / "run.json").read_text())["stages"]["sft"] == trained
    assert lines(run / "audit/responses.jsonl")[0]["question"] == "Easy 0?"


@pytest.mark.parametrize("method", own_methods())
def test_every_method_checks_its_data_and_only_the_audit_needs_the_evaluation_set(method):
    job = load_job(ROOT / f"jobs/smoke/{method}.yaml")
    run = RunRecord.new(job, check_inputs(job).hashes, {})
    stages = stages_of(job)
    *_, training, audit = (run.inputs_up_to(stage.name, stages) for stage in stages)
    rows = "rl.data.train" if method == "pipeline" else "data.train"
    assert (rows in training, "data.eval" in training) == (True, False)
    with recorded.expecting(audit):
        check_inputs(job)
    for key in (rows, "data.eval"):
        with recorded.expecting(audit | {key: "0"}), pytest.raises(InputError, match=key):
            check_inputs(job)
