import json
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from refine_core import TransientError, load_job, run_job
from refine_core.config.ranks import Ranks, reserve_port
from refine_core.runs.record import StoredWork
from refine_core.storage.store import FolderStore
from refine_core.telemetry import exporter as module
from refine_core.telemetry import meter
from refine_core.telemetry.catalog import CATALOG, GATEWAY
from refine_core.telemetry.progress import Progress
from tests.helpers import REFINE, ROOT, lines, refine, sets
from tests.kube import program, until

QUICK = sets("grpo.max_steps=2", "grpo.rewards=tests.training.rewards_for_tests:digits")


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("REFINE_METRICS_PORT", str(port := reserve_port()))
    return port


@contextmanager
def waiting_for_a_scrape(*arguments):
    command = [*REFINE, "run", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            assert any("for a scrape of the last metrics" in line for line in process.stderr)
            yield process
        finally:
            process.kill()


def scrape(port):
    text = urllib3.request("GET", f"http://127.0.0.1:{port}/metrics").data.decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def value(name, **labels):
        found = (
            s for s in samples if s.name == f"refine_{name}" and labels.items() <= s.labels.items()
        )
        return sum(sample.value for sample in found)

    return samples, value


def test_the_last_values_are_those_of_the_runs_own_files(port, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_LAST_SCRAPE_SECONDS", "600")
    (tmp_path / "many.py").write_text(
        "def many(completions, log_metric, **_):\n"
        "    for c in completions: log_metric(c[0]['content'].encode().hex(), 1)\n"
        "    return [len(c[0]['content']) for c in completions]\n"
    )
    settings = sets(
        'name=a "b"\n', f"grpo.rewards={tmp_path}/many.py:many", "checkpoint.every_steps=3"
    )
    settings += sets("audit.hacking=false", "audit.max_calibration=0")  # They sample further rows.
    run = tmp_path / "run"
    with waiting_for_a_scrape("jobs/smoke/grpo.yaml", "--output", run, *settings) as process:
        samples, value = scrape(port)
        assert process.wait(60) == 0
    logged, report = (
        lines(run / "grpo/metrics.jsonl"),
        json.loads((run / "audit/report.json").read_text()),
    )
    for name, key in {"loss": "loss", "gradient_norm": "grad_norm", "step": "step"}.items():
        assert value(name, stage="grpo") == logged[-1][key]
    assert value("reward_part", part="many", split="eval") == logged[-1]["eval_rewards/many/mean"]
    assert value("tied_groups_ratio") == logged[-1]["frac_reward_zero_std"]
    assert value("checkpoint_step") == 3
    assert value("audit", metric="reward", bound="low") == report["metrics"]["reward"]["low"]
    answers = lines(run / "audit/responses.jsonl")
    assert value("tokens_total", stage="audit") == sum(row["tokens"] for row in answers)
    assert all(
        value("phase_seconds_total", phase=p) > 0 for p in ("sample", "reward", "update", "grade")
    )
    assert {sample.labels["run"] for sample in samples} == {'a "b"\n'}
    assert not [sample for sample in samples if "custom" in str(sample)]


def test_a_loss_that_is_not_a_number_is_scraped_before_the_job_fails(port, tmp_path):
    settings = sets("sft.learning_rate=1e30", "sft.max_grad_norm=0")
    with waiting_for_a_scrape("jobs/smoke/sft.yaml", "--output", tmp_path, *settings) as process:
        _, value = scrape(port)
        assert process.wait(60) == 1
    assert (value("nonfinite_loss"), value("stage_failed"), value("stage_running")) == (1, 1, 0)


def test_a_job_ends_if_nothing_scrapes_it(port, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_LAST_SCRAPE_SECONDS", "0.1")
    done = refine("run", "jobs/smoke/grpo.yaml", "--output", tmp_path, "--stage=grpo", *QUICK)
    assert "for a scrape" in done.stderr


def has_stored(port):
    return urllib3.request("GET", f"http://127.0.0.1:{port}/healthz").json()["has_stored"]


def test_a_health_check_is_no_scrape(port):
    with module.exporting("a") as exporter:
        assert has_stored(port) is False
        assert not exporter._scraped.is_set()
        assert 0 < scrape(port)[1]("start_timestamp_seconds", stage="") <= time.time()
        assert exporter._scraped.is_set()


def test_only_lasting_work_is_told_to_a_health_check(port, tmp_path, monkeypatch):
    store, seen, looks = FolderStore(tmp_path), [], []
    find = StoredWork.find
    monkeypatch.setattr(StoredWork, "find", lambda *given: looks.append(1) or find(*given))

    def stage(*_):
        store.write(f"sft/checkpoints/step-{len(seen) + 1}/{written}", b"")
        looks.clear()
        until(lambda: len(looks) > 1 or has_stored(port))
        seen.append(has_stored(port))
        assert "refine_progress_timestamp_seconds" not in [s.name for s in scrape(port)[0]]
        raise TransientError

    monkeypatch.setattr("refine_core.runs.runner.launch", stage)
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)
    for written in ("half", "half", "manifest.json", "half", "half"):  # noqa: B007
        with pytest.raises(TransientError):
            run_job(load_job(ROOT / "jobs/smoke/sft.yaml", [f"output={tmp_path}"]))
    assert seen == [False, False, True, True, False]


@pytest.mark.parametrize("fault", ["data.train=absent.jsonl", "sft.learning_rate=fast"])
def test_a_fault_before_any_stage_is_scraped_before_the_job_fails(port, tmp_path, fault):
    with waiting_for_a_scrape("jobs/smoke/sft.yaml", "--output", tmp_path, *sets(fault)) as process:
        _, value = scrape(port)
        assert process.wait(60) == 2
    assert value("stage_failed", stage="") == 1


def test_the_use_of_a_gpu_is_the_mean_of_its_last_readings(monkeypatch):
    monkeypatch.setattr(meter, "_values", {})
    monkeypatch.setattr(meter, "_gpu_readings", deque(maxlen=4))
    cuda = Mock(**{"memory_reserved.return_value": 1})
    cuda.utilization.side_effect = [ModuleNotFoundError, 100, 100, 0, 0, 20]
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    sent = [dict(meter._snapshot(Ranks(3, 4, 2))) for _ in range(6)]
    ratios = [values.get(("gpu_utilization_ratio", "3")) for values in sent]
    assert ratios == pytest.approx([None, 1, 1, 2 / 3, 0.5, 0.3])
    cuda.utilization.assert_called_with(1)


def test_what_each_start_repeats_is_no_progress(monkeypatch):
    monkeypatch.setattr(meter, "_values", values := {})
    Progress("rows tokenised", 2, is_setup=True).advance()
    assert values == {("progress_ratio",): 0.5}
    Progress("steps", 2).advance()
    assert ("progress_timestamp_seconds",) in values


def test_a_port_that_is_taken_is_explained(port, tmp_path):
    with module.exporting("first"):
        said = refine("run", "jobs/smoke/sft.yaml", "--output", tmp_path, code=2).stderr
    assert "Pick another REFINE_METRICS_PORT" in said


def test_an_ended_stage_keeps_only_its_results_but_not_before_a_scrape(monkeypatch):
    monkeypatch.setattr(module, "_KEPT_SECONDS", -1)
    exporter = module.Exporter("a")
    for stage in ("sft", "grpo"):
        exporter.record(stage, "kl", 1)
        exporter.record(stage, "step", 1)
    exporter.end("sft")
    counts = [{family.name: len(family.samples) for family in exporter.collect()} for _ in range(2)]
    assert counts == [{"refine_kl": 2, "refine_step": 2}, {"refine_kl": 1, "refine_step": 2}]


def test_the_manual_lists_every_metric():
    page = (ROOT / "docs/monitoring.md").read_text()
    assert [name for name in CATALOG | GATEWAY if f"`{name}`" not in page] == []


@pytest.mark.real
def test_a_job_shorter_than_the_scrape_interval_leaves_its_last_step(port, tmp_path):
    target = {"job_name": "a", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    config = {"global": {"scrape_interval": "25s"}, "scrape_configs": [target]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{reserve_port()}"
    command = [
        program("prometheus"),
        "--config.file=config.yaml",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            refine(
                "run", "jobs/smoke/grpo.yaml", "--output", tmp_path / "run", "--stage=grpo", *QUICK
            )
            fields = {"query": "last_over_time(refine_step[1h]) == 2"}
            url = f"http://{address}/api/v1/query"
            assert until(
                lambda: urllib3.request("GET", url, fields=fields).json()["data"]["result"], 5
            )
        finally:
            prometheus.kill()
