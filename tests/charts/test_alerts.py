"""The rules under promtool, the dashboards, and what a real Prometheus makes of its settings."""

import json
import re
import subprocess
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import urllib3
import yaml

from refine_core.cluster.controller.metrics import JOBS
from refine_core.config.ranks import reserve_port
from refine_core.telemetry.catalog import CATALOG, GATEWAY, PREFIX
from tests.helpers import ROOT
from tests.kube import PLATFORM_CHART, helm, one, program, render, run, until

pytestmark = pytest.mark.real
# All as text, or promtool's 0x60 would be a hexadecimal number.
CASES = yaml.load(Path(__file__).with_name("alert_cases.yaml").read_text(), yaml.BaseLoader)
METRICS = CATALOG.keys() | GATEWAY.keys() | JOBS.keys() | {"store_size_bytes", "store_free_bytes"}
HERE = 'namespace="team", platform="refine"'
STATES = ("Waiting", "Running", "Restarting", "Succeeded", "Failed")
MODELS = {
    "judge": {"model": "a/b", "replicas": 2, "startupSeconds": 600},
    "small": {"model": "a/b", "engine": "transformers", "startupSeconds": 1200},
    "queued": {"model": "a/b", "queue": "gpus", "startupSeconds": 600},
    "off": {"model": "a/b", "replicas": 0},
}
THEIRS = {"prometheusRule": {"enabled": True}, "podMonitor": {"enabled": True}}
OPEN = {"monitors": [{"namespaceSelector": {}}]}


@cache
def platform():
    values = {"models": MODELS, "monitoring": THEIRS, "networkPolicy": OPEN}
    text = helm("template", "refine", PLATFORM_CHART, values, "--namespace=team")
    return [*filter(None, yaml.safe_load_all(text))]


def files(objects):
    return one(objects, "ConfigMap", "refine-prometheus")["data"]


def rules(objects):
    groups = yaml.safe_load(files(objects)["alerts.yaml"])["groups"]
    return [rule for group in groups for rule in group["rules"]]


def series_of(case):
    """Spell out a case's jobs as the controller exports them, and add the platform's labels."""
    found = {'up{component="controller"}': "1x300"} | case.get("series", {})
    for name, phases in case.get("jobs", {}).items():
        minutes = [phase for phase in phases for _ in range(int(phase["for"]))]
        columns = {f'state{{run="{name}", state="{state}"}}': state for state in STATES}
        columns |= {f'{metric[4:]}{{run="{name}"}}': None for metric in JOBS.keys() - {"job_state"}}
        for column, state in columns.items():
            values = [sample(phase, column.partition("{")[0], state) for phase in minutes]
            found[f"refine_job_{column}"] = " ".join([*values, "stale"])
    return [
        {
            "series": key if "namespace=" in key else key.replace("{", f"{{{HERE}, "),
            "values": values,
        }
        for key, values in found.items()
    ]


def sample(phase, metric, state):
    if "state" not in phase:
        return "stale"
    usual = {"pods": int(phase["state"] == "Running"), "gpus": 0, "vain_starts": 0}
    return str(int(phase["state"] == state) if state else (usual | phase).get(metric, "stale"))


def checks_of(case):
    """At each minute, the alerts that fire among those that the case is about."""
    firing = f'ALERTS{{alertstate="firing", alertname=~"{"|".join(case["alerts"])}"}}'
    for minute, alerts in case["firing"].items():
        labels = [f'{{alertname="{name}", {own}}}' for name in alerts for own in alerts[name]]
        yield {
            "expr": f"count by (alertname, {case.get('by', 'run')}) ({firing})",
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": each, "value": 1} for each in labels],
        }


@pytest.mark.parametrize("name", CASES)
def test_the_alerts_fire_when_they_should(tmp_path, name):
    case = CASES[name]
    test = {"interval": "1m", "input_series": series_of(case)}
    test |= {"promql_expr_test": [*checks_of(case)], "alert_rule_test": case.get("texts", [])}
    config = {"rule_files": ["alerts.yaml"], "evaluation_interval": "1m", "tests": [test]}
    config["group_eval_order"] = ["refine-means", "refine"]
    (tmp_path / "alerts.yaml").write_text(files(platform())["alerts.yaml"])
    (tmp_path / "case.yaml").write_text(yaml.safe_dump(config))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "case.yaml")


def test_each_alert_has_a_case_that_fires_one_that_does_not_and_a_line_in_the_manual():
    outcomes = {
        (name, name in alerts)
        for case in CASES.values()
        for name in case["alerts"]
        for alerts in case["firing"].values()
    }
    names = {rule["alert"] for rule in rules(platform()) if "alert" in rule}
    assert outcomes == {(name, fires) for name in names for fires in (True, False)}
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(Refine\w+)`", manual, re.MULTILINE)) == names
    assert [name for name in METRICS if f"`{name}`" not in manual] == []


def test_every_selector_is_limited_to_its_platform():
    assert (
        yaml.safe_load(files(platform())["alerts.yaml"])
        == one(platform(), "PrometheusRule")["spec"]
    )
    for rule in rules(platform()):
        rest = re.sub(rf"[\w:]+\{{{HERE}[^}}]*\}}", "", rule["expr"])
        assert not re.search(r"refine_|http_|\bup\b|[:{]", rest), rule


def test_a_store_outside_is_not_missed():
    store = {"secret": "aws", "runs": "s3://mine/runs", "uploads": "s3://mine/in"}
    outside = render(PLATFORM_CHART, "refine", minio={"enabled": False}, store=store)
    assert {rule.get("labels", {}).get("component") for rule in rules(outside)} == {
        None,
        "controller",
    }


def test_dashboards_and_alerts_ask_only_for_metrics_that_exist(tmp_path):
    boards = [*map(json.loads, one(platform(), "ConfigMap", "refine-dashboards")["data"].values())]
    selectors = {board["uid"]: board["templating"]["list"][-1]["name"] for board in boards}
    assert selectors == {
        "refine-jobs": "run",
        "refine-training": "run",
        "refine-trust": "run",
        "refine-ppo": "run",
        "refine-recipes": "run",
        "refine-serving": "server",
        "refine-gateway": "server",
    }
    queries = [t["expr"] for board in boards for panel in board["panels"] for t in panel["targets"]]
    assert all('namespace=~"$namespace"' in query for query in queries)
    of_runs = [query for query in queries if not re.search('refine_store_|run=""', query)]
    assert all('=~"$run"' in query or '=~"$server"' in query for query in of_runs)
    asked = " ".join([*queries, *(rule["expr"] for rule in rules(platform()))])
    assert set(re.findall(rf"(?<![\w:]){PREFIX}(\w+?)(?:_bucket)?\b", asked)) <= METRICS
    recorded = {rule.get("record") for rule in rules(platform())}
    assert set(re.findall(r"\w+:\w+:\w+", asked)) <= recorded
    own = [{"record": f"r{i}", "expr": re.sub(r"\$__\w+", "5m", q)} for i, q in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "a", "rules": own}]}))
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_panels_and_rows_do_not_overlap_and_none_asks_for_a_training_stage_by_name():
    for text in one(platform(), "ConfigMap", "refine-dashboards")["data"].values():
        places = [panel["gridPos"] for panel in json.loads(text)["panels"]]
        cells = [
            (at["x"] + x, at["y"] + y)
            for at in places
            for x in range(at["w"])
            for y in range(at["h"])
        ]
        assert len(cells) == len({*cells})
        assert max(cells)[0] == 23
        assert {*re.findall(r"stage=\W+(\w+)", text)} <= {"audit"}
    assert "stage=" not in files(platform())["alerts.yaml"]


@contextmanager
def prometheus(objects, folder, pods=()):
    """Start it with the chart's arguments and rules. `pods` stand in for what it would discover."""
    config = yaml.safe_load(files(objects)["prometheus.yaml"])
    del (scraping := config["scrape_configs"][0])["kubernetes_sd_configs"]
    address = f"127.0.0.1:{reserve_port()}"
    scraping["static_configs"] = [{"targets": [address], "labels": pod} for pod in pods]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yaml").write_text(files(objects)["alerts.yaml"])
    pod = one(objects, "Deployment", "refine-prometheus")["spec"]["template"]["spec"]
    words = [
        re.sub("=/(etc/refine)?", f"={folder}/", each) for each in pod["containers"][0]["args"]
    ]

    def ask(route):
        with suppress(urllib3.exceptions.HTTPError):
            reply = urllib3.request("GET", f"http://{address}/{route}", retries=False)
            return reply.data.decode() if reply.status == 200 else None
        assert process.poll() is None
        return None

    with subprocess.Popen(
        [program("prometheus"), *words, f"--web.listen-address={address}"]
    ) as process:
        try:
            until(lambda: ask("-/ready"))
            yield ask
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("values", "limit"),
    [
        ({}, 16 * 2**30),
        ({"volume": {"size": "1.5Ti"}}, 1.2 * 2**40),
        ({"volume": {"size": "500M"}}, 400e6),
        ({"volume": {"size": "2000000k"}}, 1.6e9),
        ({"retentionSize": "15GB"}, 15 * 2**30),
        ({"volume": {"existingClaim": "old"}}, 0),
        ({"volume": {"existingClaim": "old"}, "retentionSize": "900MB"}, 900 * 2**20),
    ],
)
def test_prometheus_is_bound_by_size(tmp_path, values, limit):
    with prometheus(render(PLATFORM_CHART, "refine", prometheus=values), tmp_path) as ask:
        found = re.search(r"\nprometheus_tsdb_retention_limit_bytes (\S+)", ask("metrics"))
    assert float(found[1]) == pytest.approx(limit)


def test_prometheus_loads_the_rules_and_scrapes_only_ports_with_metrics(tmp_path):
    def pod(name, port, phase="Running", ready="true", **labels):
        own = {"name": name, "container_port_name": port, "phase": phase, "ready": ready}
        own |= {f"label_{key}": value for key, value in labels.items()}
        own |= {"label_refine_platform": "refine"}
        return {f"__meta_kubernetes_pod_{key}": value for key, value in own.items()} | {
            "__meta_kubernetes_namespace": "team"
        }

    def part(name):
        return {"app_kubernetes_io_component": name, "app_kubernetes_io_instance": "refine"}

    job = {"refine_workload": "a", "app_kubernetes_io_instance": "a"}
    pods = [
        pod("store", "metrics", **part("minio")),
        pod("s3", "http", **part("minio")),
        pod("broken-store", "metrics", ready="false", **part("minio")),
        pod("controller", "metrics", **part("controller")),
        pod("loading", "http", ready="false", refine_server="job", **part("job")),
        pod("job", "metrics", **job),
        pod("rendezvous", "pytorchjob-port", **job),
        pod("starting", "metrics", phase="Pending", **job),
    ]
    with prometheus(platform(), tmp_path, pods) as ask:
        groups = json.loads(ask("api/v1/rules"))["data"]["groups"]
        targets = until(lambda: json.loads(ask("api/v1/targets"))["data"]["activeTargets"])
    assert sum(len(group["rules"]) for group in groups) == len(rules(platform()))
    names = ("namespace", "platform", "component", "release", "server")
    assert {t["labels"]["pod"]: [*map(t["labels"].get, names)] for t in targets} == {
        "store": ["team", "refine", "minio", "refine", None],
        "controller": ["team", "refine", "controller", "refine", None],
        "loading": ["team", "refine", "model", "refine", "job"],
        "job": ["team", "refine", "job", "a", None],
    }
    own = yaml.safe_load(files(platform())["prometheus.yaml"])["scrape_configs"][0]
    for endpoint in one(platform(), "PodMonitor")["spec"]["podMetricsEndpoints"]:
        theirs = re.sub(r"(source|target)L", r"\1_l", json.dumps(endpoint["relabelings"]))
        assert json.loads(theirs) == own["relabel_configs"]
