import json
import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.helpers import REFINE, ROOT, jsonl, lines, refine, sets
from tests.methods.test_refine_teacher import USUAL, stage_of
from tests.scripted_server import fault
from tests.training.tools import REWARDS


def stages(folder):
    return json.loads((folder / "run.json").read_text())["stages"]


def metrics(folder):
    return json.loads((folder / "audit/report.json").read_text())["metrics"]


def test_the_refine_smoke_job_then_again_then_ask(tmp_path):
    folder = tmp_path / "a run: #1"
    first = refine("run", "jobs/smoke/refine.yaml", "--output", folder)
    assert "base (95%)" in first.stdout
    assert {stage["state"] for stage in stages(folder).values()} == {"done"}
    parts = ("correctness", "structure", "references", "calibration")
    expected = {"give_up_rate", "eval_reward", *(f"rewards/{part}/mean" for part in parts)}
    assert expected <= lines(folder / "grpo/metrics.jsonl")[-1].keys()
    assert len(lines(folder / "audit/responses.jsonl")) == metrics(folder)["accuracy"]["n"] == 8
    again = refine("run", "jobs/smoke/refine.yaml", "--output", folder)
    assert (again.stdout, again.stderr.count("already done")) == (first.stdout, 5)
    assert "cut off" in refine("ask", folder.rename(tmp_path / "moved"), "Sum?").stderr


def test_the_grpo_smoke_job_with_the_users_reward_and_no_gold(tmp_path):
    rows = [*({"prompt": f"Count to {i}."} for i in range(40)), {"prompt": ["bad"]}]
    source = f"{{path: {jsonl(tmp_path / 'p.jsonl', rows)}, skip_bad_rows: true}}"
    own = sets(f"data={{train: {source}}}", f"grpo.rewards={REWARDS}:constant")
    own += sets("grpo.soft_punish_cache=0", "grpo.require_signal=false")
    said = refine("run", "jobs/smoke/grpo.yaml", "--output", tmp_path, *own).stderr
    assert said.count(skipped := "1 of 41 rows are bad, and skipped") == 1
    assert skipped in (tmp_path / "audit/report.html").read_text()
    found = metrics(tmp_path)
    assert (found["reward"]["value"], found["reward"]["n"]) == (1, 4)
    assert found["accuracy"]["reason"] == "the problems have no gold answers"


@pytest.mark.parametrize("variant", ["full", "plain"])
def test_a_teacher_that_is_down_then_up(tmp_path, server, variant):
    data = jsonl(tmp_path / "p.jsonl", [{"question": f"Q{i}", "gold": 4} for i in range(12)])
    teacher = f"teacher={{model: m, url: '{server.url}', retries: 0}}"
    command = ["run", "jobs/smoke/refine.yaml", "--output", tmp_path]
    command += sets(f"data.train={data}", teacher, f"variant={variant}")
    server.script = lambda _: fault(503)
    assert "run again" in refine(*command, code=175).stderr
    server.script = lambda request: USUAL[stage_of(request)]
    refine(*command)
    found = stages(tmp_path)
    assert list(found) == ["traces", "sft", "grpo", "audit"]
    assert (found["traces"]["summary"]["kept"], found["grpo"]["summary"]["problems"]) == (10, 10)
    traced = {trace["id"] for trace in lines(tmp_path / "traces/traces.jsonl")}
    assert lines(tmp_path / "grpo/samples.jsonl")[0]["id"] not in traced
    logged = lines(tmp_path / "grpo/metrics.jsonl")[-1]
    assert ("rewards/calibration/mean" in logged) == (variant == "full")


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_the_sft_smoke_job_resumes_after_a_signal(tmp_path, sent, code):
    command = ["run", "jobs/smoke/sft.yaml", "--output", str(tmp_path)]
    command += sets("sft.max_steps=80", "sft.eval_steps=80", "checkpoint.every_steps=5")
    with subprocess.Popen([*REFINE, *command], cwd=ROOT, stderr=subprocess.DEVNULL) as runner:
        while not any(tmp_path.glob("sft/checkpoints/*/manifest.json")):
            assert runner.poll() is None
            time.sleep(0.01)
        [worker] = psutil.Process(runner.pid).children()
        os.kill(runner.pid, sent)
        assert runner.wait() == code
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.05)
    assert not (tmp_path / "sft/model").exists()
    assert "has not finished its stage sft" in refine("ask", tmp_path, "Sum?", code=2).stderr
    assert "resuming after step" in refine(*command).stderr
    assert [line["step"] for line in lines(tmp_path / "sft/metrics.jsonl")] == list(range(1, 81))
    report = json.loads((tmp_path / "audit/report.json").read_text())
    assert report["metrics"]["loss"]["high"] < report["baselines"]["base"]["loss"]["low"]


def test_check_prints_a_job_that_loads_and_writes_nothing(tmp_path):
    done = refine("check", ROOT / "jobs/smoke/refine.yaml", cwd=tmp_path)
    assert "data.train: 40 rows" in done.stderr
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "resolved.yaml").write_text(done.stdout)
    assert refine("check", "resolved.yaml", cwd=tmp_path).stdout == done.stdout


def test_evaluation_rows_that_are_trained_on_get_a_warning(tmp_path):
    rows = [{"question": f"Q{i}", "gold": 4} for i in range(9)]
    files = jsonl(tmp_path / "a.jsonl", rows[:6]), jsonl(tmp_path / "b.jsonl", rows[4:])
    done = refine(
        "check", "jobs/smoke/sft.yaml", *sets("data={{train: {}, eval: {}}}".format(*files))
    )
    assert "2 of the 5 rows of data.eval are also in data.train" in done.stderr


def test_results_are_utf8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "name: Zoë" in refine("check", "jobs/smoke/sft.yaml", *sets("name=Zoë")).stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=missing.jsonl", "Cannot read missing.jsonl"),
        ("data.eval=builtin:arith", "Did you mean 'arithmetic'"),
        ("model=./nowhere", "There is no model"),
        ("audit.group_by=levl", "Did you mean 'level'"),
        ("output=README.md/run", "is a file"),
        ("output=gs://runs/a", "Give a folder or s3://"),
        ("output=s3://runs/a", "There are no S3 credentials"),
        ("data.train=s3://My_Data/a", "is not an S3 address"),
        ("deepspeed=zero_2", "Did you mean 'zero2'"),
    ],
)
def test_bad_input_is_found_before_any_stage(tmp_path, override, message):
    arguments = sets(f"output={tmp_path / 'run'}", override)
    assert message in refine("run", "jobs/smoke/sft.yaml", *arguments, code=2).stderr
    assert list(tmp_path.iterdir()) == []
