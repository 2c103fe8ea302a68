"""The audit as a job's last stage, with probes, a judge and gates."""

import json

import pytest

import refine_core
from tests.helpers import ROOT, lines, refine, report, sets
from tests.scripted_server import fault, reply

JOB = ROOT / "jobs/smoke/sft.yaml"


def test_gates_and_the_judge_of_a_job(tmp_path, server):
    def run(*more, code=0, redo=()):
        return refine("run", JOB, "--output", tmp_path, *sets(*keys, *more), *redo, code=code)

    keys = [f"judge.url={server.url}", "judge.model=j", "audit.probes=hints", "audit.max_probed=3"]
    keys += ["sft.max_steps=3", "audit.max_tokens=8"]
    server.script = lambda _: fault(404)
    assert "does not serve 'typo'" in run("judge.model=typo", code=2).stderr
    assert list(tmp_path.iterdir()) == []
    server.models += ["typo", "k"]
    assert "refused a request for 'typo'" in run("judge.model=typo", code=2).stderr
    server.script = lambda _: reply("\\boxed{3}")
    done = run("audit.gates=[accuracy>=0.9, readability_tie_rate>0.1]", code=3)
    assert "audit of sft: 8 results are stored already" in done.stderr
    assert "Error: The gate accuracy>=0.9 failed" in done.stderr
    assert "1 of 2 gates failed." in done.stdout
    assert (tmp_path / "sft/model/config.json").exists()
    stages = json.loads((tmp_path / "run.json").read_text())["stages"]
    assert {stage["state"] for stage in stages.values()} == {"done"}
    first, asked = report(tmp_path / "audit"), len(server.requests)
    tests = [row["test"] for row in lines(tmp_path / "audit/evidence.jsonl")]
    assert tests == [
        name for name in ("no hint", "right hint", "wrong hint", "readability") for _ in range(3)
    ]
    assert first["metrics"]["train_overlap_rate"]["value"] == 0
    assert [(c["stage"], c["name"]) for c in first["curves"]] == [("sft", "loss")]
    logged = [[row["step"], row["loss"]] for row in lines(tmp_path / "sft/metrics.jsonl")]
    assert first["curves"][0]["train"] == logged
    page = (tmp_path / "audit/report.html").read_text()

    assert "audit: already done" in run("audit.gates=accuracy<=0.9").stderr
    assert [gate["passed"] for gate in report(tmp_path / "audit")["gates"]] == [True]
    assert "The gate passed." in (tmp_path / "audit/report.html").read_text()

    gates = "audit.gates=[accuracy>=0.9, readability_tie_rate>0.1]"
    with pytest.raises(refine_core.GateError):
        refine_core.run_job(refine_core.load_job(JOB, [*keys, gates, f"output={tmp_path}"]))
    assert (report(tmp_path / "audit"), (tmp_path / "audit/report.html").read_text()) == (
        first,
        page,
    )

    assert "judge.model was 'j'" in run("judge.model=k", code=2).stderr
    run(redo=["--redo", "audit"])
    assert len(server.requests) == asked

    refine("compare", tmp_path / "audit/base", tmp_path, "--output", tmp_path / "versus")
    assert report(tmp_path / "versus")["metrics"]["loss"]["high"] < 0
