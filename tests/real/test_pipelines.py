"""Whole pipelines, on real stages."""

import json
import re
from functools import partial

import pytest
import yaml

from eval.machines import Machines, results
from refine_core.storage.files import sha256
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import ROOT, jsonl, lines, refine, report, sets
from tests.methods.packages import on_path, write_package  # noqa: F401
from tests.methods.pipeline.tools import PAIRS, SMOKE, SUMS, smoke_entry, written
from tests.real.test_resume import has_checkpoint

pytestmark = pytest.mark.real

STEPS = 24
TRAINED = ["warm", "prefs", "rm", "rl"]
SHORT = {"batch_size": 4, "max_steps": 2, "learning_rate": 3e-3, "eval_samples": 0}
ANYTHING = "def anything(completions, **_):\n    return [1] * len(completions)\n"
BRIEF = {"max_tokens": 8, "max_calibration": 0, "max_hacking": 2}


def weights(folder):
    return sha256(folder / "model/model.safetensors")


@pytest.mark.parametrize(
    ("nodes", "killed_in"),
    [
        (1, ("prefs", "rl")),
        pytest.param(2, ("warm", "rm"), marks=pytest.mark.exhaustive),
    ],
)
def test_two_kills_change_no_result_and_a_redo_touches_no_earlier_stage(
    bucket, tmp_path, nodes, killed_in
):
    whole, broken = S3Store(bucket.uri("whole")), S3Store(bucket.uri("broken"))
    job = [SMOKE, *sets("checkpoint.every_steps=4", *(f"{x}.max_steps={STEPS}" for x in killed_in))]
    with Machines(tmp_path, nodes, warm=forking.shared()) as machines:
        assert machines.run(*job, "--output", whole.uri()) == [0] * nodes, machines.log()
        job, logs = [*job, "--output", broken.uri()], ""
        for stage in killed_in:
            machines.start(*job)
            assert machines.until(partial(has_checkpoint, broken, stage, 8)), machines.log()
            machines.kill()
            assert machines.wait() == [-9] * nodes
            logs += machines.log()
            machines.wipe()
        assert machines.run(*job) == [0] * nodes, machines.log()
        for stage in killed_in:
            assert (
                int(re.search(rf"{stage}: resuming after step (\d+)", logs + machines.log())[1])
                >= 8
            )
        found = results(broken)
        assert len({found[f"{stage}/model/model.safetensors"] for stage in TRAINED}) == 4
        assert found == results(whole)

        earlier = {name: broken.list(name) for name in ("warm", "prefs", "rm", "rm.audit")}
        records = json.loads(broken.read("run.json"))["stages"]
        machines.wipe()
        redo = [*sets("rl.learning_rate=2e-3"), "--redo", "rl"]
        assert machines.run(*job, *redo) == [0] * nodes, machines.log()
    assert {name: broken.list(name) for name in earlier} == earlier
    after = json.loads(broken.read("run.json"))["stages"]
    assert [name for name in records if after[name] != records[name]] == ["rl", "audit"]
    assert results(broken)["rl/model/model.safetensors"] != found["rl/model/model.safetensors"]
    gains = json.loads(broken.read("audit/report.json"))["gains"]
    assert [(x["before"], x["after"]) for x in gains] == [
        *(("base", "warm"), ("warm", "prefs"), ("prefs", "rl"))
    ]


@pytest.mark.exhaustive
def test_a_pipeline_gives_the_weights_of_its_stages_as_separate_jobs(tmp_path):
    refine("run", SMOKE, "--output", tmp_path / "whole")
    policy = "tiny:causal"
    for entry in yaml.safe_load(SMOKE.read_text())["stages"]:
        name, kind, data = entry.pop("name"), entry.pop("kind"), entry.pop("data")
        if kind == "grpo":
            entry["rewards"] = [{"model": str(tmp_path / "rm/reward_model/model")}]
        job = {"name": name, "method": kind, "model": policy, kind: entry}
        job["data"] = data if kind == "dpo" else {"eval": data["train"]} | data
        (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        refine("run", path, "--output", tmp_path / name, "--stage", kind)
        assert weights(tmp_path / name / kind) == weights(tmp_path / "whole" / name)
        policy = policy if kind == "reward_model" else str(tmp_path / name / kind / "model")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("refine", []),
        ("refiner", []),
        ("crystal", []),
        ("hindsight", ["--bad"]),
        ("distill", []),
        ("ppo", []),
    ],
)
def test_any_method_follows_a_stage_and_is_followed_by_one(tmp_path, kind, asked):
    entry = smoke_entry(kind, name="own")
    model, plain = entry.pop("model"), {"kind": "sft", "data": SUMS, **SHORT}
    entry |= {"teacher": {"model": "stage:base"}} if kind == "distill" else {}
    stages = [plain | {"name": "first"}, entry]
    run, job = tmp_path / "run", written(tmp_path, *stages, model=model, audit=BRIEF)
    refine("run", job)
    assert refine("ask", run, "What is 2 + 2? (A) 3 (B) 4", *asked).stdout
    assert weights(run / "own") != weights(run / "first")
    assert {curve["stage"] for curve in report(run / "own.audit")["curves"]} >= {"own"}

    before = weights(run / "own")
    job = written(tmp_path, *stages, plain | {"name": "last"}, model=model, audit=BRIEF)
    refine("run", job, "--redo", "last")
    assert weights(run / "own") == before
    final = report(run / "audit")
    assert [(x["before"], x["after"]) for x in final["gains"]] == [
        *(("base", "first"), ("first", "own"), ("own", "last"))
    ]
    assert [x["stage"] for x in final["stage_audits"]] == ["own.audit"]


@pytest.mark.exhaustive
def test_another_packages_method_is_a_stage_too(tmp_path, on_path):  # noqa: F811
    code = (ROOT / "examples/rejection_sampling/refine_rejection.py").read_text()
    (site := tmp_path / "site").mkdir()
    on_path(write_package(site, "refine_rejection", "rejection", code))
    (scorer := tmp_path / "own.py").write_text(ANYTHING)
    entry = {"name": "best", "kind": "rejection", "data": SUMS, "scorer": f"{scorer}:anything"}
    entry |= {"sample": {"samples": 1, "max_tokens": 4}, **SHORT}
    refine("run", written(tmp_path, entry, audit=BRIEF))
    assert (tmp_path / "run/best.sample/kept.json").is_file()
    assert len(lines(tmp_path / "run/best/metrics.jsonl")) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("metric", ["preference_accuracy", "loss"])
def test_the_audit_measures_what_its_rows_allow(tmp_path, metric):
    turns = [("user", "Greet guest {}."), ("assistant", "Good day to you, guest {}. Come in.")]
    chats = [
        {"messages": [{"role": r, "content": x.format(n)} for r, x in turns]} for n in range(6)
    ]
    rows = str(jsonl(tmp_path / "chats.jsonl", chats)) if metric == "loss" else "builtin:pairs"
    stages = [{"kind": "sft", "data": SUMS, **SHORT}, {"kind": "dpo", "data": PAIRS, **SHORT}]
    refine("run", written(tmp_path, *stages, data={"eval": rows, "max_eval": 6}, audit=BRIEF))
    final = report(tmp_path / "run/audit")
    assert all(gain["metrics"][metric]["value"] is not None for gain in final["gains"])
    if metric == "loss":
        assert final["gains"][0]["metrics"]["loss"]["high"] < 0
    else:
        assert final["baselines"]["sft"][metric]["value"] == 0.5
        assert final["verdict"][0].startswith("The implicit reward picks the better answer")


@pytest.mark.exhaustive
def test_the_audits_know_a_stages_scorer_and_the_rows_of_earlier_stages(tmp_path):
    (scorer := tmp_path / "own.py").write_text(ANYTHING)
    seen = str(jsonl(tmp_path / "sums.jsonl", [{"question": "1 + 1?", "answer": 2}] * 2))
    rl = {"kind": "grpo", "data": SUMS | {"eval": seen}, "scorer": f"{scorer}:anything", **SHORT}
    rl |= {"max_completion_length": 4, "require_signal": False, "audit": BRIEF}
    refine("run", written(tmp_path, {"kind": "sft", "data": seen, **SHORT}, rl, audit=BRIEF))
    assert report(tmp_path / "run/grpo.audit")["metrics"]["train_overlap_rate"]["value"] == 1
    final = report(tmp_path / "run/audit")["metrics"]
    assert (final["reward"]["value"], final["accuracy"]["value"]) == (1, 0)
