"""The dashboard of the newer kinds, on a real Prometheus that scrapes real runs."""

import subprocess
import time

import pytest
import yaml

from refine_core.config.ranks import reserve_port
from tests.cluster.tools import ask_prometheus, empty_queries
from tests.helpers import lines, refine, report
from tests.kube import PLATFORM_CHART, one, program, render

pytestmark = [pytest.mark.real, pytest.mark.exhaustive]


@pytest.fixture
def prometheus(tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_METRICS_PORT", str(port := reserve_port()))
    monkeypatch.setenv("REFINE_LAST_SCRAPE_SECONDS", "600")
    target = {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": "team", "pod": "a"}}
    jobs = [{"job_name": "a", "static_configs": [target]}]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{reserve_port()}"
    command = [program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            yield f"http://{address}"
        finally:
            process.kill()


def test_every_panel_has_data_and_it_is_that_of_the_runs_files(prometheus, tmp_path):
    boards = one(render(PLATFORM_CHART, "refine"), "ConfigMap", "refine-dashboards")["data"]
    started = time.time()

    def empty(board, run=".+"):
        return empty_queries(prometheus, boards[f"refine-{board}.json"], started, run=run)

    def last(series):
        [found] = ask_prometheus(prometheus, "query", query=f"last_over_time({series}[1h])")
        return float(found["value"][1])

    refine("run", "jobs/smoke/pipeline.yaml", "--output", (run := tmp_path / "pipeline"))
    assert all("teacher" in query for query in empty("recipes"))
    refine("run", "jobs/smoke/distill.yaml", "--output", tmp_path / "distill")
    assert empty("recipes") == []
    assert len(empty("recipes", run="another")) > 12
    prefs, rm = (lines(run / stage / "metrics.jsonl")[-1] for stage in ("prefs", "rm"))
    assert last('refine_dpo_margin{split="train"}') == pytest.approx(prefs["rewards/margins"])
    assert last('refine_reward_model_margin{split="train"}') == pytest.approx(rm["margin"])
    own = report(run / "rm.audit")["metrics"]["preference_accuracy"]["low"]
    assert last('refine_audit{stage="rm.audit", metric="preference_accuracy", bound="low"}') == own
    gain = report(run / "audit")["gains"][-1]
    series = f'refine_audit_gain{{after="{gain["after"]}", metric="accuracy", bound="high"}}'
    assert last(series) == gain["metrics"]["accuracy"]["high"]
