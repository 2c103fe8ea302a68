"""Runs that an earlier version stored. If one of these fails, migrate: never store them again."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.helpers import call, jsonl, lines, report
from tests.promises.release import run

LAST = {"sft": "sft", "grpo": "grpo", "ppo": "ppo", "refine": "grpo"}
LAST |= {"refiner": "loop", "crystal": "ppo", "hindsight": "hindsight"}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("method", LAST)
def test_a_stopped_run_opens_with_its_job_and_its_data(method):
    assert f"{LAST[method]} (stopped), audit\n" in call("check", f"{method}.yaml").stderr


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("method", LAST)
def test_a_stopped_run_resumes_as_it_did_then(warm, method):
    log = Path(method, LAST[method], "metrics.jsonl")
    before, then = lines(log), lines(f"after/{method}.jsonl")
    assert len(before) < len(then)
    said = run(warm, Path.cwd(), "run", f"{method}.yaml")
    assert f"{LAST[method]}: resuming after step {len(before)}" in said
    now = lines(log)
    assert now[: len(before)] == before
    assert [line["step"] for line in now] == [line["step"] for line in then]
    for name in ("loss", "grad_norm", "learning_rate"):  # Another CPU rounds in another way.
        assert now[len(before)][name] == pytest.approx(then[len(before)][name], rel=1e-2, abs=1e-5)
    assert report(Path(method, "audit"))["metrics"]


def test_other_data_names_what_would_be_read_as_it_was():
    jsonl(Path("sft.jsonl"), [row | {"system_prompt": "Be brief."} for row in lines("sft.jsonl")])
    assert (
        "`system_prompt` or `weight` in ignore_columns" in call("check", "sft.yaml", code=2).stderr
    )


def test_a_finished_run_is_shown_gated_compared_and_asked():
    metrics = report(Path("finished/audit"))["metrics"]
    gated = ["run", "refine.yaml", "--output=finished", "--set=audit.gates=accuracy>=0.9"]
    assert call(*gated, code=3).stderr.count("already done") == 5
    assert report(Path("finished/audit"))["metrics"] == metrics
    call("compare", "finished/audit/base", "finished", "--output", "versus")
    assert json.loads(Path("versus/report.json").read_text())["metrics"]["accuracy"]["n"] == 4
    assert call("ask", "finished", "Sum?").stdout.strip()
