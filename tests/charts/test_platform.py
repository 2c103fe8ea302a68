import json
import shutil
import subprocess

import pytest

from tests.charts.tools import issuer_settings
from tests.kube import (
    JOB_CHART,
    PLATFORM_CHART,
    VERSION,
    get,
    helm,
    one,
    pod_templates,
    render,
    run,
)

pytestmark = pytest.mark.real
MODELS = {
    "judge": {"model": "Qwen/QwQ-32B", "gpus": 2, "args": ["--max-model-len=9"], "env": {"A": 1}},
    "small": {"model": "s3://runs/a/sft/model", "servedName": "a", "engine": "transformers"},
    "careful": {"model": "s3://runs/a", "abstain": True},
    "idle": {"model": "a/b", "replicas": 0, "modelCacheClaim": "hub", "nodeSelector": {"a": "b"}},
}
ON = {"enabled": True, "labels": {"release": "theirs"}}
WATCHED = {"networkPolicy": {"monitors": [{"namespaceSelector": {}}]}}
OUTSIDE = WATCHED | {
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
ROLE = {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/a"}}
ACCESS = {
    "serviceAccounts": {"job": ROLE, "server": ROLE},
    "submitters": [{"kind": "Group", "name": "ml"}],
    "authorities": "-----BEGIN CERTIFICATE-----\n",
    "proxy": {"url": "http://proxy.example:3128"},
}


def platform(name="refine", /, **values):
    return render(PLATFORM_CHART, name, **values)


def pod(objects, part):
    return one(objects, "Deployment", f"refine-{part}")["spec"]["template"]["spec"]


def names(objects, kind):
    return {each["metadata"]["name"] for each in objects if each["kind"] == kind}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"models": MODELS, "prometheus": {"volume": {"existingClaim": "old"}}},
        {"models": MODELS, **OUTSIDE, **ACCESS},
        WATCHED
        | {
            "prometheus": {"enabled": False},
            "grafana": {"prometheusUrl": "http://p", "secret": "s"},
        },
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
    own, outside = platform(), platform(**OUTSIDE, **ACCESS)
    parts = {f"refine-{part}" for part in ("minio", "prometheus", "grafana", "controller")}
    assert names(own, "Deployment") == parts
    assert names(outside, "Deployment") == {"refine-issuer", "refine-controller"}
    for kind in ("PodMonitor", "PrometheusRule"):
        assert not names(own, kind)
        assert one(outside, kind)["metadata"]["labels"]["release"] == "theirs"
    boards = [one(each, "ConfigMap", "refine-dashboards") for each in (own, outside)]
    assert [each["metadata"]["labels"].get("release") for each in boards] == [None, "theirs"]
    for kind, name in (("RoleBinding", "refine-submitter"), ("ConfigMap", "refine-authorities")):
        assert name in names(outside, kind) - names(own, kind)
    variables = [one(each, "ConfigMap", "refine-store")["data"].keys() for each in (own, outside)]
    assert variables[1] - variables[0] == {"HTTPS_PROXY", "NO_PROXY", "REFINE_EXTRA_CA_FILE"}
    for name in ("refine-job", "refine-server"):
        plain, given = (one(each, "ServiceAccount", name) for each in (own, outside))
        assert "imagePullSecrets" not in plain
        assert given["imagePullSecrets"] == [{"name": "pull"}, {"name": "more"}]
        assert given["metadata"]["annotations"] == ROLE["annotations"]
    made = {f"refine-{name}" for name in ("seed", "store", "store-read", "api-key", "grafana")}
    assert issuer_settings(own)["generated"].keys() == made
    assert issuer_settings(outside)["generated"].keys() == {"refine-seed"}


@pytest.mark.parametrize("values", [{}, {"models": MODELS, **OUTSIDE, **ACCESS}])
def test_two_renders_are_equal_and_hold_no_secret(values):
    first, second = (helm("template", "refine", PLATFORM_CHART, values) for _ in range(2))
    assert first == second
    assert not names(platform(**values), "Secret")


def test_the_store_has_a_priority_and_a_disruption_budget():
    usual = platform()
    labels = one(usual, "Deployment", "refine-minio")["spec"]["template"]["metadata"]["labels"]
    budget = one(usual, "PodDisruptionBudget")["spec"]
    assert budget["selector"]["matchLabels"].items() <= labels.items()
    assert budget["minAvailable"] == 1
    other = platform(minio={"disruptionBudget": False, "priorityClassName": "high"})
    assert not names(other, "PodDisruptionBudget")
    assert [pod(each, "minio").get("priorityClassName") for each in (usual, other)] == [
        None,
        "high",
    ]


def test_the_controller_and_the_issuer_find_room_where_the_store_does():
    place = {"priorityClassName": "high", "nodeSelector": {"a": "b"}, "tolerations": [{"key": "a"}]}
    objects = platform(minio=place)
    assert place.items() <= pod(objects, "controller").items()
    assert one(objects, "Pod")["spec"]["tolerations"] == place["tolerations"]
    own = {"priorityClassName": "own", "nodeSelector": {"c": "d"}}
    assert own.items() <= pod(platform(minio=place, controller=own), "controller").items()
    assert own.items() <= pod(platform(**OUTSIDE, issuer=own), "issuer").items()


def test_the_controller_has_no_sidecar_between_it_and_the_jobs():
    template = one(platform(), "Deployment", "refine-controller")["spec"]["template"]
    assert template["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


@pytest.mark.parametrize("values", [{"models": MODELS}, OUTSIDE], ids=["usual", "outside"])
def test_each_container_has_the_requests_that_a_quota_demands(values):
    for template in pod_templates(platform(**values)):
        for container in template["spec"]["containers"]:
            assert {"cpu", "memory"} <= container["resources"]["requests"].keys()


@pytest.mark.parametrize("program", ["silo", "minio"])
def test_the_store_starts_under_either_name_with_a_new_root_key(program, tmp_path):
    store = pod(platform(), "minio")["containers"][0]
    (tools := tmp_path / "bin").mkdir()
    for name in ("sh", "mkdir", "head", "od", "tr"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / program).symlink_to(shutil.which("echo"))
    files = {
        each["name"]: tmp_path / each["name"] for each in store["env"] if "ROOT" in each["name"]
    }
    keys = set()
    for _ in range(2):
        command = [*store["command"][:4], tmp_path / "bucket"]
        said = subprocess.check_output(command, env=files | {"PATH": str(tools)}, text=True)
        assert said.startswith("server /data/buckets ")
        keys |= {file.read_text() for file in files.values()}
    assert [len(key) for key in keys] == [40] * 4
    assert "secret" not in json.dumps(store).lower()
    assert "token" not in [mount["name"] for mount in store["volumeMounts"]]


@pytest.mark.parametrize(
    ("values", "secrets"),
    [
        ({}, ["refine-store-read"]),
        ({"store": {"secret": "mine"}}, ["refine-store-read"]),
        (OUTSIDE, ["aws"]),
        (OUTSIDE | {"store": OUTSIDE["store"] | {"readSecret": "reader"}}, ["reader"]),
        (OUTSIDE | ACCESS, []),
        (OUTSIDE | ACCESS | {"store": OUTSIDE["store"] | {"secret": ""}}, []),
    ],
)
def test_a_model_server_gets_the_narrowest_key_that_there_is(values, secrets):
    server = pod(platform(models=MODELS, **values), "small")
    sources = server["containers"][0]["envFrom"]
    assert [each["secretRef"]["name"] for each in sources if "secretRef" in each] == secrets
    assert server["serviceAccountName"] == "refine-server"


def test_each_image_takes_a_digest():
    digest = f"sha256:{'a' * 64}"
    values = {part: {"image": f"{part}:1@{digest}"} for part in ("minio", "prometheus", "grafana")}
    values["image"] = {"digests": dict.fromkeys(("refine", "refine-server"), digest)}
    pods = pod_templates(platform(models=MODELS, **values))
    images = {each["image"] for template in pods for each in template["spec"]["containers"]}
    tags = ("minio:1", "prometheus:1", "grafana:1", f"refine:{VERSION}", f"refine-server:{VERSION}")
    assert images == {f"{tag}@{digest}" for tag in tags}


def test_model_servers_share_a_cluster_and_request_their_disk():
    classes = {"schedulerName": "a", "runtimeClassName": "b", "priorityClassName": "c"}
    given = classes | {"queue": "gpus", "labels": {"team": "ml"}}
    own = {
        "model": "a/b",
        "resources": {"requests": {"cpu": 1}, "limits": {"ephemeral-storage": "9Gi"}},
    }
    bare = {"model": "a/b", "resources": {"requests": {"ephemeral-storage": 0}}}
    objects = platform(models=MODELS | {"shared": own | given, "bare": bare})
    labels = {"team": "ml", "kueue.x-k8s.io/queue-name": "gpus"}
    for name, is_set in (("shared", True), ("judge", False)):
        made = one(objects, "Deployment", f"refine-{name}")
        for found in (made["metadata"], made["spec"]["template"]["metadata"]):
            assert found["labels"].items() & labels.items() == (labels.items() if is_set else set())
        assert {k: v for k, v in pod(objects, name).items() if k in classes} == (
            classes if is_set else {}
        )
    disks = {
        name: pod(objects, name)["containers"][0]["resources"]["requests"].get("ephemeral-storage")
        for name in ("judge", "small", "idle", "shared", "bare")
    }
    assert disks == {"judge": "80Gi", "small": "5Gi", "idle": "2Gi", "shared": None, "bare": None}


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


def test_claims_survive_an_upgrade_and_an_uninstall(namespace):
    def kept():
        found = get("pvc", "-l", "app.kubernetes.io/name=refine-platform")["items"]
        return {each["metadata"]["name"]: each["metadata"]["uid"] for each in found}

    assert "helm test refine" in helm("install", "refine", PLATFORM_CHART, {})
    assert len(first := kept()) == 2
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
    assert pod["serviceAccountName"] in names(get("serviceaccounts")["items"], "ServiceAccount")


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
        ({"models": {"issuer": {"model": "b"}}}, "uses that name"),
        ({"store": {"readSecret": "refine-store"}}, "must be another Secret"),
        ({"authorities": "ca.crt"}, "authorities"),
        ({"authorities": "-----BEGIN CERTIFICATE----- PRIVATE KEY"}, "holds a private key"),
        ({"proxy": {"url": "http://me:password@proxy"}}, "proxy"),
        ({"proxy": {"except": ["a, b"]}}, "except"),
        ({"submitters": [{"kind": "Team", "name": "a"}]}, "submitters"),
        ({"serviceAccounts": {"jobs": {}}}, "jobs"),
        ({"image": {"digests": {"refine": "latest"}}}, "digests"),
        ({"minio": {"buckets": ["a; b"]}}, "buckets"),
        ({"store": {"endpoint": "https://s3.example"}}, "minio.enabled=false"),
        ({"store": {"runs": "runs"}}, "runs"),
        ({"prometheus": {"enabled": False}}, "Grafana has no Prometheus"),
        ({"monitoring": {"scrapeSeconds": 60}}, "scrapeSeconds"),
    ],
)
def test_bad_values_are_refused(values, message):
    assert message in helm("template", "refine", PLATFORM_CHART, values, ok=False)
