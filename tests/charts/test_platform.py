import json
import re
from pathlib import Path

import pytest
import yaml

from refine_core.telemetry.catalog import CATALOG, GATEWAY
from tests.kube import JOB_CHART, PLATFORM_CHART, get, helm, one, pod_templates, render, run

pytestmark = pytest.mark.real
MODELS = {
    "judge": {"model": "Qwen/QwQ-32B", "gpus": 2, "args": ["--max-model-len=9"], "env": {"A": 1}},
    "small": {"model": "s3://runs/a/sft/model", "servedName": "a", "engine": "transformers"},
    "careful": {"model": "s3://runs/a", "abstain": True},
    "idle": {"model": "a/b", "replicas": 0, "modelCacheClaim": "hub", "nodeSelector": {"a": "b"}},
}
ON = {"enabled": True, "labels": {"release": "theirs"}}
OUTSIDE = {
    "minio": {"enabled": False},
    "prometheus": {"enabled": False},
    "grafana": {"enabled": False},
    "store": {"secret": "aws", "runs": "s3://mine/runs/", "uploads": "s3://mine/in"},
    "apiKeySecret": "key",
    "hubTokenSecret": "hub",
    "imagePullSecrets": ["pull", "more"],
    "image": {"registry": "registry.example", "tag": "7"},
    "monitoring": dict.fromkeys(("podMonitor", "prometheusRule", "dashboards"), ON),
}


def platform(name="refine", /, **values):
    return render(PLATFORM_CHART, name, **values)


def names(objects, kind):
    return {each["metadata"]["name"] for each in objects if each["kind"] == kind}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"models": MODELS, "prometheus": {"volume": {"existingClaim": "old"}}},
        {"models": MODELS, **OUTSIDE},
        {"prometheus": {"enabled": False}, "grafana": {"prometheusUrl": "http://p", "secret": "s"}},
    ],
)
def test_the_server_accepts_it_and_nothing_is_exposed(accept, values):
    objects = platform("vllm", **values)
    assert accept(objects).count("created") > len(objects)
    assert {o["spec"].get("type") for o in objects if o["kind"] == "Service"} == {None}
    assert {template["spec"]["enableServiceLinks"] for template in pod_templates(objects)} == {
        False
    }


def test_each_switch_in_both_states():
    own, outside = platform(), platform(**OUTSIDE)
    assert names(own, "Deployment") == {"refine-minio", "refine-prometheus", "refine-grafana"}
    assert names(own, "Secret") == {"refine-store", "refine-api-key", "refine-grafana"}
    assert not names(own, "PodMonitor") | names(own, "PrometheusRule")
    assert (
        "grafana_dashboard" not in one(own, "ConfigMap", "refine-dashboards")["metadata"]["labels"]
    )
    assert {o["kind"] for o in outside} == {"ConfigMap", "PodMonitor", "PrometheusRule", "Pod"}
    for kind, name in (
        ("PodMonitor", None),
        ("PrometheusRule", None),
        ("ConfigMap", "refine-dashboards"),
    ):
        assert one(outside, kind, name)["metadata"]["labels"]["release"] == "theirs"


def test_the_pod_monitor_finds_jobs_and_servers():
    objects = platform(models=MODELS, **OUTSIDE)
    spec = one(objects, "PodMonitor")["spec"]
    job = render(JOB_CHART, job="method: sft")
    for template in pod_templates([job, one(objects, "Deployment", "refine-judge")]):
        assert spec["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        ports = {port["name"] for port in template["spec"]["containers"][0]["ports"]}
        assert len(ports & {endpoint["port"] for endpoint in spec["podMetricsEndpoints"]}) == 1


def test_model_servers():
    objects = platform(models=MODELS, modelDefaults={"sharedMemory": "1Gi"})
    made = {name: one(objects, "Deployment", f"refine-{name}")["spec"] for name in MODELS}
    servers = [each["template"]["spec"]["containers"][0] for each in made.values()]
    judge, small, careful, idle = servers
    assert ["--abstain" in each["args"] for each in servers] == [False, False, True, False]
    assert careful["args"].index("--abstain") < careful["args"].index("--")
    assert judge["args"][-3:] == ["Qwen/QwQ-32B", "--tensor-parallel-size=2", "--max-model-len=9"]
    assert small["args"][-3:] == ["--name=a", "--", "s3://runs/a/sft/model"]
    assert (judge["image"], small["image"]) == ("refine-server:0.2.0", "refine:0.2.0")
    limits = [each["resources"].get("limits") for each in (judge, small, idle)]
    assert limits == [{"nvidia.com/gpu": "2"}, None, {"nvidia.com/gpu": "1"}]
    assert [each["replicas"] for each in made.values()] == [1, 1, 1, 0]
    assert {"name": "shm", "mountPath": "/dev/shm"} in judge["volumeMounts"]
    memory = {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}}
    assert memory in made["judge"]["template"]["spec"]["volumes"]


def test_secrets_and_claims_survive_an_upgrade_and_an_uninstall(namespace):
    def kept():
        found = get("secrets,pvc", "-l", "app.kubernetes.io/name=refine-platform")["items"]
        return {
            (o["kind"], o["metadata"]["name"]): (o["metadata"]["uid"], o.get("data")) for o in found
        }

    assert "helm test refine" in helm("install", "refine", PLATFORM_CHART, {})
    assert len(first := kept()) == 5
    notes = helm("upgrade", "refine", PLATFORM_CHART, {"models": MODELS})
    assert 'small: {url: "http://refine-small:8000/v1", model: "a"}' in notes
    run("helm", "uninstall", "refine")
    assert get("deployments")["items"] == []
    helm("install", "refine", PLATFORM_CHART, {})
    assert kept() == first


def test_an_installed_job_takes_its_defaults_from_the_platform(namespace):
    helm("install", "refine", PLATFORM_CHART, OUTSIDE)
    assert "s3://mine/runs/x" in helm("install", "x", JOB_CHART, {"job": "method: sft"})
    [pod] = (template["spec"] for template in pod_templates(get("pytorchjobs")))
    assert pod["containers"][0]["image"] == "registry.example/refine:7"
    assert pod["imagePullSecrets"] == [{"name": "pull"}, {"name": "more"}]
    secrets = re.findall(r'"secret(?:Key)?Ref": \{[^}]*"name": "(\w+)"', json.dumps(pod))
    assert sorted(secrets) == ["aws", "hub", "key"]


def test_the_alerts_fire_when_they_should(tmp_path):
    objects = platform()
    for name, text in one(objects, "ConfigMap", "refine-prometheus")["data"].items():
        (tmp_path / name).write_text(text)
    cases = Path(__file__).with_name("alert_cases.yaml").read_text()
    (tmp_path / "cases.yaml").write_text(cases)
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "cases.yaml")
    rules = yaml.safe_load((tmp_path / "alerts.yaml").read_text())
    assert rules == one(platform(**OUTSIDE), "PrometheusRule")["spec"]
    assert [r["alert"] for r in rules["groups"][1]["rules"] if r["alert"] not in cases] == []


def test_dashboards_and_alerts_ask_only_for_metrics_that_exist(tmp_path):
    objects = platform()
    boards = [*map(json.loads, one(objects, "ConfigMap", "refine-dashboards")["data"].values())]
    selectors = {board["uid"]: board["templating"]["list"][-1]["name"] for board in boards}
    assert selectors == {
        "refine-training": "run",
        "refine-trust": "run",
        "refine-ppo": "run",
        "refine-serving": "server",
        "refine-gateway": "server",
    }
    queries = [t["expr"] for board in boards for panel in board["panels"] for t in panel["targets"]]
    assert all('=~"$run"' in query or '=~"$server"' in query for query in queries)
    alerts = one(objects, "ConfigMap", "refine-prometheus")["data"]["alerts.yaml"]
    used = re.findall(
        r"\brefine_(\w+?)(?:_bucket)?\b(?!:increase|:ratio)", " ".join([*queries, alerts])
    )
    assert set(used) <= CATALOG.keys() | GATEWAY.keys()
    rules = [
        {"record": f"r{i}", "expr": re.sub(r"\$__\w+", "5m", q)} for i, q in enumerate(queries)
    ]
    (tmp_path / "rules.yaml").write_text(
        yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]})
    )
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rules.yaml")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": {"a": {}}}, "models.a needs `model`"),
        ({"models": {"a": {"modle": "b"}}}, "modle"),
        ({"models": {"a": {"model": "b", "gpus": 0}}}, "vLLM needs a GPU"),
        ({"models": {"a": {"model": "b", "engine": "tgi"}}}, "engine"),
        ({"models": {"a": {"model": "s3://b/c", "abstain": "yes"}}}, "abstain"),
        ({"models": {"a": {"model": "Qwen/Qwen3-8B", "abstain": True}}}, "needs an audited run"),
        ({"models": {"minio": {"model": "b"}}}, "uses that name"),
        ({"models": {"My_Judge": {"model": "b"}}}, "My_Judge"),
        ({"minio": {"enabled": False}}, "needs store.secret"),
        ({"minio": {"enabled": False}, "store": {"secret": "a"}}, "someone else's"),
        ({"minio": {"buckets": ["a; b"]}}, "buckets"),
        ({"store": {"endpoint": "https://s3.example"}}, "minio.enabled=false"),
        ({"store": {"runs": "runs"}}, "runs"),
        ({"prometheus": {"enabled": False}}, "Grafana has no Prometheus"),
        ({"monitoring": {"scrapeSeconds": 60}}, "scrapeSeconds"),
    ],
)
def test_bad_values_are_refused(values, message):
    assert message in helm("template", "refine", PLATFORM_CHART, values, ok=False)
