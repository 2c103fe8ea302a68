import re

import pytest
import yaml

from refine_core.config.job import Endpoint
from refine_core.generation.api_keys import key_for
from tests.helpers import ROOT
from tests.kube import (
    JOB_CHART,
    LAUNCHERS,
    PLATFORM_CHART,
    VERSION,
    get,
    helm,
    one,
    pod_templates,
    render,
    run,
    unseen,
)

pytestmark = pytest.mark.real
SMOKE = (ROOT / "jobs/smoke/grpo.yaml").read_text()
DIGEST = "sha256:" + "a" * 64
SERVED = SMOKE.replace("grpo:", "grpo:\n  vllm_mode: server")
EVERYTHING = {
    "overrides": ["grpo.max_steps=2"],
    "files": {"code/rewards.py": "x = 1\n", "ds.json": "{}"},
    "nodes": 3,
    "gpusPerNode": 8,
    "resources": {"limits": {"memory": "64Gi"}},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists", "effect": "NoSchedule"}],
    "queue": "research",
    "labels": {"cost": "1", "refine/platform": "another"},
    "schedulerName": "volcano",
    "image": {"registry": "registry.example:5000/team", "tag": "7", "digest": DIGEST},
    "imagePullSecrets": ["pull"],
    "hubTokenSecret": "hub",
    "storeSecret": "mine",
    "serviceAccountName": "trainer",
    "sharedMemory": "2Gi",
    "scratch": {"size": "1Ti", "storageClass": "fast"},
    "modelCacheClaim": "models",
    "gracePeriodSeconds": 600,
    "nccl": {"NCCL_IB_HCA": "mlx5", "NCCL_BUFFSIZE": 8388608},
    "rdma": {"resource": "rdma/ib", "count": 2, "networks": ["a", "b"]},
    "env": {"FLAG": True},
    "envSecrets": ["judge"],
    "volumes": [{"name": "extra", "emptyDir": {}}],
    "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    "podLabels": {"team": "a"},
    "podAnnotations": {"note": "b"},
}


def job(name="x", /, **values):
    return render(JOB_CHART, name, **{"job": SMOKE} | values)


def refusal(name="x", /, **values):
    return helm("template", name, JOB_CHART, unseen(name, {"job": SMOKE} | values), ok=False)


def variables(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_server_accepts_every_shipped_job_and_every_value(accept, launcher):
    files = [path for path in ROOT.glob("jobs/*/*.yaml") if path.parent.name != "manifests"]
    assert len(files) >= 9
    objects = [o for path in files for o in job(job=path.read_text(), launcher=launcher)]
    objects += job(launcher=launcher, **EVERYTHING)
    objects += job(job=SERVED, launcher=launcher, gpusPerNode=1)
    assert accept(objects).count("created") > len(objects)


def test_that_check_can_fail(accept):
    assert "restricted" in accept(job(securityContext={"capabilities": None}), ok=False)
    one(objects := job(), "PyTorchJob")["spec"]["runPolicy"]["cleanPods"] = "All"
    assert "unknown field" in accept(objects, ok=False)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_each_value_reaches_every_pod(launcher):
    objects = job(launcher=launcher, runtimeClassName="nvidia", **EVERYTHING)
    [labels] = (each["metadata"]["labels"] for each in objects if each["kind"].lower() == launcher)
    assert labels["kueue.x-k8s.io/queue-name"] == "research"
    templates = pod_templates(objects)
    assert templates
    for each in objects + templates:
        assert {"cost": "1", "refine/platform": "refine"}.items() <= each["metadata"][
            "labels"
        ].items()
    for template in templates:
        pod, metadata = template["spec"], template["metadata"]
        [container], volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
        assert container["image"] == f"registry.example:5000/team/refine-trainer:7@{DIGEST}"
        limits = {"memory": "64Gi", "nvidia.com/gpu": "8", "rdma/ib": "2"}
        assert container["resources"]["limits"] == limits
        assert container["args"][-2:] == ["--output=s3://runs/x", "--set=grpo.max_steps=2"]
        expected = {"NCCL_BUFFSIZE": "8388608", "FLAG": "true", "HF_HOME": "/cache"}
        expected["HF_TOKEN"] = {"secretKeyRef": {"name": "hub", "key": "HF_TOKEN"}}
        assert expected.items() <= variables(container).items()
        secrets = [each["secretRef"]["name"] for each in container["envFrom"][1:]]
        assert secrets == [f"{labels['refine/workload']}-job-keys", "mine", "judge"]
        assert pod["runtimeClassName"] == "nvidia"
        for key in ("nodeSelector", "tolerations", "serviceAccountName", "schedulerName"):
            assert pod[key] == EVERYTHING[key]
        assert pod["imagePullSecrets"] == [{"name": "pull"}]
        assert pod["terminationGracePeriodSeconds"] == 600
        assert {mount["name"] for mount in container["volumeMounts"]} == volumes.keys()
        assert "storageClassName: fast" in yaml.safe_dump(volumes["scratch"])
        assert metadata["annotations"]["k8s.v1.cni.cncf.io/networks"] == "a,b"
        assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("a", "b")
        data = one(objects, "ConfigMap")["data"]
        items = volumes["files"]["configMap"]["items"]
        assert {item["path"]: data[item["key"]] for item in items} == EVERYTHING["files"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_defaults_that_other_charts_have_got_wrong(launcher):
    text = SMOKE + "checkpoint: {grace_seconds: 300.5}\nresources: {nodes: 2}\n"
    templates = pod_templates(job("vllm", job=text, launcher=launcher))
    assert templates
    for template in templates:
        pod = template["spec"]
        assert pod["enableServiceLinks"] is pod["automountServiceAccountToken"] is False
        assert template["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "8Gi"}} in pod[
            "volumes"
        ]
        assert {"name": "shm", "mountPath": "/dev/shm"} in pod["containers"][0]["volumeMounts"]
        assert pod["terminationGracePeriodSeconds"] == 321
        assert pod["containers"][0]["image"] == f"refine:{VERSION}"
        assert "limits" not in pod["containers"][0]["resources"]
    [template] = pod_templates(job(launcher=launcher, istioInjection=True))
    assert "istio" not in str(template)


def test_the_names_that_the_operator_relies_on():
    """Its CRD accepts any role, container and port, and it then fails to find them."""
    spec = one(job(job=SERVED, nodes=4, gpusPerNode=2), "PyTorchJob")["spec"]
    roles = spec["pytorchReplicaSpecs"]
    assert {role: each["replicas"] for role, each in roles.items()} == {"Master": 1, "Worker": 3}
    assert spec["nprocPerNode"] == "2"
    for role in roles.values():
        [container] = role["template"]["spec"]["containers"]
        assert (role["restartPolicy"], container["name"]) == ("ExitCode", "pytorch")
        assert {"name": "pytorchjob-port", "containerPort": 23456} in container["ports"]
        assert "readinessProbe" not in container
        assert not [name for name in variables(container) if name.startswith("PET_")]
    assert [*one(job(), "PyTorchJob")["spec"]["pytorchReplicaSpecs"]] == ["Master"]


def test_several_nodes_have_no_master_so_the_operator_adds_no_init_container():
    made = one(job(nodes=4), "PyTorchJob")
    [(role, workers)] = made["spec"]["pytorchReplicaSpecs"].items()
    assert (role, workers["replicas"]) == ("Worker", 4)
    assert made["spec"]["elasticPolicy"] == {"minReplicas": 4, "maxReplicas": 4}
    own = variables(workers["template"]["spec"]["containers"][0])
    assert own["PET_MASTER_ADDR"] == f"{made['metadata']['name']}-worker-0"
    assert "replica-index" in own["PET_NODE_RANK"]["fieldRef"]["fieldPath"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "5Gi"),
        ({"gpusPerNode": 8}, "160Gi"),
        ({"scratch": {"size": "1Ti"}}, "1Ti"),
        ({"scratch": {"size": "1Ti", "storageClass": "fast"}}, "2Gi"),
        ({"resources": {"requests": {"ephemeral-storage": "9Gi"}}}, "9Gi"),
        ({"resources": {"limits": {"ephemeral-storage": "1Gi"}}}, None),
        ({"resources": {"requests": {"ephemeral-storage": 0}}}, None),
    ],
)
def test_a_pod_requests_the_disk_that_its_scratch_takes(values, expected):
    [template] = pod_templates(job(**values))
    requests = template["spec"]["containers"][0]["resources"]["requests"]
    assert requests.get("ephemeral-storage") == expected


def test_the_limits_reach_the_runner_and_a_variable_of_the_users_wins():
    [template] = pod_templates(job(stallSeconds=7200, env={"REFINE_JOIN_SECONDS": 5}))
    [container] = template["spec"]["containers"]
    expected = {"REFINE_STALL_SECONDS": "7200", "REFINE_JOIN_SECONDS": "5"}
    assert expected.items() <= variables(container).items()
    probe = container["livenessProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] > 7200


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_render_without_a_cluster_is_stable_and_guesses_nothing(launcher):
    def rendered(ok=True, **values):
        return helm(
            "template", "x", JOB_CHART, {"job": SMOKE, "launcher": launcher} | values, ok=ok
        )

    assert re.search("set: output .*, image.registry .*, image.tag", rendered(ok=False))
    image = {"registry": "r.example", "digest": DIGEST}
    assert "set: output (such as s3://runs/x)." in rendered(ok=False, image=image)
    assert "set: image.registry" in rendered(ok=False, image={"tag": "7"}, output="s3://a/b")
    whole = EVERYTHING | {"image": image, "output": "s3://a/b"}
    assert (text := rendered(**whole)) == rendered(**whole)
    assert f'"r.example/refine-trainer@{DIGEST}"' in text


def test_an_installed_job_takes_the_platforms_digest_unless_it_names_a_tag(namespace):
    image = {"registry": "r.example", "digests": {"refine": DIGEST}}
    helm("install", "refine", PLATFORM_CHART, {"image": image})
    for name, values, expected in [
        ("a", {}, f"refine:{VERSION}@{DIGEST}"),
        ("b", {"image": {"tag": "7", "registry": ""}}, "refine:7"),
        ("c", {"gpusPerNode": 1}, f"refine-trainer:{VERSION}"),
    ]:
        helm("install", name, JOB_CHART, {"job": SMOKE} | values)
        [pod] = pod_templates(get("pytorchjobs", "-l", f"app.kubernetes.io/instance={name}"))
        assert pod["spec"]["containers"][0]["image"] == f"r.example/{expected}"


def test_the_names_that_trainer_relies_on_and_the_order_that_it_needs(namespace):
    helm("install", "x", JOB_CHART, unseen("x", {"job": SMOKE, "launcher": "trainjob", "nodes": 2}))
    [runtime], [made] = get("trainingruntimes")["items"], get("trainjobs")["items"]
    assert int(runtime["metadata"]["resourceVersion"]) < int(made["metadata"]["resourceVersion"])
    assert made["spec"]["runtimeRef"]["name"] == runtime["metadata"]["name"]
    assert made["spec"]["trainer"] == {"numNodes": 2, "numProcPerNode": 1}
    [node] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    labels = node["template"]["metadata"]["labels"]
    assert labels["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    assert node["name"] == pod_templates(node)[0]["spec"]["containers"][0]["name"] == "node"
    run("helm", "uninstall", "x")
    assert get("trainingruntimes,trainjobs,configmaps")["items"] == []


@pytest.mark.parametrize("launcher", ["job", "trainjob"])
def test_an_indexed_job_fails_on_every_code_that_a_restart_cannot_mend(launcher):
    text = yaml.safe_dump(objects := job(launcher=launcher))
    name = pod_templates(objects)[0]["spec"]["containers"][0]["name"]
    rule = f"FailJob onExitCodes: containerName: {name} operator: NotIn values: - 137 - 143 - 175 "
    assert rule in " ".join(text.split())


def test_the_longest_name_leaves_room_for_every_launchers_suffix():
    name = one(job("a" * 36), "PyTorchJob")["metadata"]["name"]
    for suffix in ("-worker-9998", "-9998-abcde", "-node-0-9998-abcde"):
        assert re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", name + suffix)


@pytest.mark.parametrize("name", ["a" * 37, "7b", "a.b"])
def test_a_name_that_is_no_host_name_is_refused(name):
    assert "with a letter first" in refusal(name)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_an_upgrade_replaces_the_job_only_if_something_changed(namespace, launcher):
    def identities():
        return [each["metadata"]["uid"] for each in get(f"{launcher}s")["items"]]

    values = unseen("x", {"job": SMOKE, "launcher": launcher})
    assert "refine logs -f x" in helm("install", "x", JOB_CHART, values)
    first = identities()
    helm("upgrade", "x", JOB_CHART, values)
    assert identities() == first
    helm("upgrade", "x", JOB_CHART, unseen("x", values | {"image": {"tag": "new"}}))
    assert len(second := identities()) == len(first) == 1
    assert second != first


def test_a_rollout_server_runs_beside_the_first_node_only():
    text = SERVED + "resources: {gpus_per_node: 4}"
    values = {"job": text, "nodes": 2, "rolloutServer": {"gpus": 2}, "overrides": ["model=a/b"]}
    master, worker = (template["spec"] for template in pod_templates(job(**values)))
    [server] = master["initContainers"]
    assert "initContainers" not in worker
    assert server["args"][3:5] == ["a/b", "--tensor-parallel-size=2"]
    assert server["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    assert variables(server)["REFINE_API_KEY"] == ""  # The trainer sends none.
    assert "each would get a rollout server" in refusal(**values, launcher="job")
    own = text.replace("grpo:", "grpo:\n  vllm_server_base_url: http://mine:8000")
    assert "initContainers" not in str(job(job=own, networkPolicy={"enabled": False}))
    for section in ("ppo:", "distill:"):
        assert "initContainers" in str(job(job=text.replace("grpo:", section)))
    assert "initContainers" in str(job(job=own.replace("mine", "localhost")))
    assert "No server is at" in refusal(job=own.replace("mine:8000", "localhost:9"))
    assert master["containers"][0]["resources"]["requests"] == {
        "cpu": "4",
        "memory": "32Gi",
        "ephemeral-storage": "80Gi",
    }


def pipeline(*stages):
    return yaml.safe_dump({"model": "a/b", "stages": [*stages], "resources": {"gpus_per_node": 1}})


SAMPLES = {"kind": "grpo", "vllm_mode": "server"}


@pytest.mark.parametrize(
    ("stages", "overrides", "served"),
    [
        ([{"kind": "sft"}, {"kind": "grpo"}], [], None),
        ([SAMPLES, SAMPLES | {"kind": "distill"}], ["grpo.beta=0.1"], "a/b"),
        ([{"kind": "sft"}, {"kind": "refine", "grpo": {"vllm_mode": "server"}}], [], "a/b"),
        ([{"kind": "sft", "model": "c/d"}, SAMPLES], [], "c/d"),
        ([{"kind": "sft", "name": "warm"}, SAMPLES], ["warm.model=c/d"], "c/d"),
        ([{"kind": "reward_model", "model": "c/d"}, SAMPLES], ["model=e/f"], "e/f"),
        (
            [{"kind": "sft"}, {"kind": "dpo", "model": "c/d"}, SAMPLES | {"model": "stage:sft"}],
            [],
            "a/b",
        ),
    ],
)
def test_a_pipelines_rollout_server_has_the_model_that_its_stages_descend_from(
    stages, overrides, served
):
    [pod] = pod_templates(job(job=pipeline(*stages), overrides=overrides))
    servers = pod["spec"].get("initContainers", [])
    assert [server["args"][3] for server in servers] == [served] * bool(served)


def test_each_stage_of_a_pipeline_needs_a_rollout_server_that_suits_it():
    other = SAMPLES | {"name": "more", "model": "c/d"}
    assert "grpo and more descend from different" in refusal(job=pipeline(SAMPLES, other))
    text = pipeline(SAMPLES, other | {"vllm_server_base_url": "http://mine:8000"})
    assert "Set networkPolicy.peers" in refusal(job=text)
    assert "initContainers" in str(job(job=text, networkPolicy={"enabled": False}))
    for override in ("more.vllm_mode=colocate", "more={}", "stages=[]", "stages.0.model=e"):
        assert "the chart reads" in refusal(job=text, overrides=[override])


def test_the_platforms_key_goes_only_to_its_own_servers(monkeypatch):
    def receivers(**values):
        [pod] = pod_templates(job(platform="ours", **values))
        own = variables(pod["spec"]["containers"][0])
        monkeypatch.setenv("REFINE_API_KEY", "secret")
        hosts = own["REFINE_API_KEY_HOSTS"].replace("$(POD_NAMESPACE)", "team")
        monkeypatch.setenv("REFINE_API_KEY_HOSTS", hosts)
        return [x for x in ours + others if key_for(Endpoint(model="m", url=f"http://{x}:8000/v1"))]

    ours = [f"ours-judge{end}" for end in ("", ".team", ".team.svc", ".team.svc.cluster.local")]
    others = [
        "mine",
        "api.example",
        "ours-judge.example",
        "ours-judge.other.svc",
        "ours-a.b.team",
    ]
    assert receivers() == ours
    assert receivers(env={"REFINE_API_KEY_HOSTS": "api.example"}) == ["api.example"]


def test_users_text_stays_text():
    text = 'a: "{{ .Values }}" $(HOME) \\ é\n---\nkind: Pod\r\n\n\n'
    objects = job(files={"a b.py": text}, overrides=[f"name={text}"], env={"A": text})
    [container] = pod_templates(objects)[0]["spec"]["containers"]
    assert one(objects, "ConfigMap")["data"] == {"file-0": text, "job.yaml": SMOKE}
    assert container["args"][-1] == f"--set=name={text}".replace("$", "$$")
    assert variables(container)["A"] == text.replace("$", "$$")


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [("here", "s3://b/x", "s3://b/x"), ("s3://own/a", "", "s3://own/a"), ("s3://a/b", "/v", "/v")],
)
def test_a_run_is_never_left_in_a_pod(own, given, expected):
    made = one(job(job=f"{SMOKE}output: {own}", output=given), "PyTorchJob")
    assert made["metadata"]["annotations"]["refine/output"] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"job": ""}, "--set-file job=FILE"),
        ({"job": "jobs/smoke/sft.yaml"}, "not the text of a job file"),
        ({"job": SMOKE + "resources: {nodes: -1}"}, "resources.nodes"),
        ({"gracePeriodSeconds": 105}, "Use 110 or more"),
        ({"overrides": ["resources.nodes=2"]}, "the chart reads"),
        ({"overrides": ["grpo.vllm_mode=server"]}, "the chart reads"),
        ({"overrides": ["distill={vllm_mode: server}"]}, "the chart reads"),
        ({"job": SERVED, "overrides": ["grpo={}"]}, "the chart reads"),
        ({"job": "stages: {kind: sft}"}, "not a list of stages"),
        ({"job": "stages: [sft]"}, "needs a `kind`"),
        ({"overrides": ["seed"]}, "overrides"),
        ({"output": "runs/a"}, "output"),
        ({"files": {"../a.py": ""}}, "within the working folder"),
        ({"files": {"/a.py": ""}}, "within the working folder"),
        ({"files": {"a": "x" * 1_000_001}}, "over 1 MB"),
        ({"scratch": {"storageClass": "fast"}}, "needs a scratch.size"),
        ({"launcher": "trainjob", "ttlSecondsAfterFinished": 0}, "has no ttl"),
        ({"launcher": "torchjob"}, "launcher"),
        ({"launcher": None}, "launcher"),
        ({"nodes": 0}, "nodes"),
        ({"job": SMOKE + "output: runs/here", "output": ""}, "set: output"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"deadlineSeconds": None}, "deadlineSeconds"),
        ({"stallSeconds": 0}, "stallSeconds"),
        ({"gpusPerNode": -1}, "gpusPerNode"),
        ({"sharedMemory": "8GB"}, "sharedMemory"),
        ({"resources": {"limits": {"memroy": "1Gi"}}}, "memroy"),
        ({"tolerations": [{"efect": "NoSchedule"}]}, "efect"),
        ({"nccl": {"IB_HCA": "a"}}, "IB_HCA"),
        ({"env": {"PET_NNODES": "2"}}, "PET_NNODES"),
    ],
)
def test_bad_values_are_refused(values, message):
    assert message in refusal(**values)
