"""The cluster commands against a real API server and a real MinIO. No pod runs here."""

import json
import os
from pathlib import Path

import pytest
import yaml

from refine_core.cluster.platform import USUAL_SETTINGS
from refine_core.config.ranks import reserve_port
from refine_core.data.synthetic.arithmetic import word_problems
from tests.charts.tools import acting_as
from tests.helpers import ROOT, call, jsonl, refine, sets
from tests.kube import (
    JOB_CHART,
    LAUNCHERS,
    PLATFORM_CHART,
    apply_crds,
    get,
    helm,
    kubectl,
    pod_templates,
    run,
    unseen,
)
from tests.real.minio import KEY, SECRET

pytestmark = pytest.mark.real
SMOKE = ROOT / "jobs/smoke/grpo.yaml"
KINDS = "pytorchjobs,trainjobs,jobs,trainingruntimes,configmaps,services,networkpolicies"


@pytest.fixture
def store(namespace, bucket, minio, monkeypatch):
    """The platform's store is the only one that the commands know of."""
    keys = (
        f"--from-literal=AWS_ACCESS_KEY_ID={KEY}",
        f"--from-literal=AWS_SECRET_ACCESS_KEY={SECRET}",
    )
    kubectl("create", "secret", "generic", "aws", *keys)
    own = {"secret": "aws", "endpoint": minio.url}
    own |= {"runs": bucket.uri("runs"), "uploads": bucket.uri("in")}
    off = {part: {"enabled": False} for part in ("minio", "prometheus", "grafana")}
    helm("install", "refine", PLATFORM_CHART, off | {"store": own, "image": {"tag": "7"}})
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    return bucket


def made():
    return get(KINDS, "-l", "app.kubernetes.io/name=refine-job")["items"]


def end(kind="pytorchjob"):
    [job] = get(f"{kind}s")["items"]
    patch = json.dumps({"status": {"conditions": [{"type": "Succeeded", "status": "True"}]}})
    kubectl(
        "patch", kind, job["metadata"]["name"], "--subresource=status", "--type=merge", "-p", patch
    )


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_submit_status_and_cancel(store, launcher):
    assert refine("submit", SMOKE, "--launcher", launcher).stdout == "smoke-grpo\n"
    [job] = get(f"{launcher}s")["items"]
    parts = [each for each in made() if each["kind"] not in (job["kind"], "NetworkPolicy")]
    [policy] = get("networkpolicies", "-l", "app.kubernetes.io/name=refine-job")["items"]
    assert "ownerReferences" not in policy["metadata"]  # It would be gone before the pods.
    assert {part["metadata"]["ownerReferences"][0]["uid"] for part in parts} == {
        job["metadata"]["uid"]
    }
    assert pod_templates(made())[0]["spec"]["containers"][0]["image"] == "refine:7"
    row = refine("status").stdout.splitlines()[1].split()
    assert [*row[:2], row[-1]] == ["smoke-grpo", "Waiting", store.uri("runs/smoke-grpo")]
    assert "submit it again to resume" in refine("cancel", "smoke-grpo").stderr
    assert made() == []
    assert get("networkpolicies", "-l", "app.kubernetes.io/name=refine-job")["items"] == []


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_submitters_role_is_enough(store, launcher, tmp_path, monkeypatch):
    kubectl("create", "serviceaccount", "ada")
    values = {"submitters": [{"kind": "ServiceAccount", "name": "ada"}]}
    helm("upgrade", "refine", PLATFORM_CHART, values, "--reuse-values")
    monkeypatch.setenv("HELM_DRIVER", "configmap")
    with acting_as("ada", tmp_path):
        call("submit", SMOKE, "--launcher", launcher, "--no-check-data")
        assert "Waiting" in call("status", "smoke-grpo").stdout
        assert "No pod of it has a log" in call("logs", "smoke-grpo").stderr
        call("cancel", "smoke-grpo")
        call("data", "push", SMOKE, store.uri("in/job.yaml"))
        call("data", "pull", store.uri("in/job.yaml"), tmp_path / "job.yaml")
        helm("install", "a", JOB_CHART, job := {"job": SMOKE.read_text(), "launcher": launcher})
        helm("upgrade", "a", JOB_CHART, job | {"nodes": 2})
        run("helm", "uninstall", "a")
        for refused in ("get secrets", "get secret refine-seed", "get deployments", "get roles"):
            assert "Forbidden" in kubectl(*refused.split(), ok=False)
    assert get(f"{launcher}s")["items"] == []


def test_where_policies_are_not_allowed_no_right_to_them_is_needed(store, tmp_path):
    kubectl("create", "serviceaccount", "ada")
    off = {"networkPolicy": {"enabled": False}}
    (file := tmp_path / "values.yaml").write_text(yaml.safe_dump(off))
    values = off | {"submitters": [{"kind": "ServiceAccount", "name": "ada"}]}
    helm("upgrade", "refine", PLATFORM_CHART, values, "--reuse-values")
    assert "networkpolicies" not in str(get("roles"))  # Nobody can grant what they lack.
    with acting_as("ada", tmp_path):
        said = call("submit", SMOKE, "--no-check-data", code=2).stderr
        assert "networkPolicy.enabled to false" in said
        call("submit", SMOKE, "--no-check-data", "--values", file)
        call("cancel", "smoke-grpo")
    assert made() == []


def test_where_jobs_have_a_cloud_identity_the_users_own_key_is_used(store, monkeypatch):
    values = {"store": {"secret": ""}, "serviceAccounts": {"job": {"annotations": {"role": "a"}}}}
    helm("upgrade", "refine", PLATFORM_CHART, values, "--reuse-values")
    push = ("data", "push", SMOKE, store.uri("in/job.yaml"), "--platform=refine")
    assert "no S3 credentials" in call(*push, code=2).stderr
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    call(*push)
    assert store.read("in/job.yaml") == SMOKE.read_bytes()


def test_a_web_identity_is_used_only_where_there_is_no_platform(store, tmp_path, monkeypatch):
    """A notebook's pod may have one for other ends. The absent token keeps this away from AWS."""
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "absent"))
    push = ("data", "push", SMOKE, store.uri("in/job.yaml"))
    assert "Using the store of the platform" in call(*push).stderr
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    assert "AWS_WEB_IDENTITY_TOKEN_FILE names" in call(*push, code=2).stderr


def test_the_sdk_sends_the_pytorchjob_as_the_chart_wrote_it(store, tmp_path):
    values = {"nodes": 2, "gpusPerNode": 1, "scratch": {"size": "1Gi", "storageClass": "a"}}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    command = [
        "submit",
        SMOKE,
        "--values",
        tmp_path / "values.yaml",
        *sets("grpo.vllm_mode=server"),
    ]
    printed = [*yaml.safe_load_all(refine(*command, "--dry-run").stdout)]
    assert made() == []
    refine(*command)
    for port in (p for t in pod_templates(printed) for p in t["spec"]["containers"][0]["ports"]):
        port["protocol"] = "TCP"  # The server's default.
    sent, written = (pod_templates(each) for each in (get("pytorchjobs"), printed))
    assert sent == written != []


def test_what_a_pod_gets_runs_resumes_and_is_redone_once(store, minio, tmp_path, monkeypatch):
    (laptop := tmp_path / "laptop/code").mkdir(parents=True)
    (laptop / "helper.py").write_text("SCALE = 0.5\n")
    (laptop / "mine.py").write_text(
        "from helper import SCALE\ndef half(completions, **_): return [SCALE] * len(completions)\n"
    )
    data = jsonl(tmp_path / "sums é.jsonl", word_problems("train", 20, 0))
    own = sets(f"data.train={data}", "grpo.rewards=code/mine.py:half", "grpo.max_steps=1")
    for name in ("judge", "measure"):
        (laptop / f"{name}.py").write_text("def one(gold, **_): return [1] * len(gold)")
    own += sets("scorer=code/judge.py:one", "audit.metrics=code/measure.py:one")
    own += sets("grpo.soft_punish_cache=0", "grpo.require_signal=false")

    def submit(*more, code=0):
        return refine("submit", SMOKE, *own, *more, cwd=laptop.parent, code=code).stderr

    assert "sums é.jsonl is uploaded to" in submit()
    assert "has not ended" in submit(code=2)
    assert "has not ended" in submit(
        "--name=other", "--output", store.uri("runs/smoke-grpo"), code=2
    )
    pod, [config] = pod_templates(made())[0]["spec"], [o for o in made() if "data" in o]
    for item in (
        i for volume in pod["volumes"] for i in volume.get("configMap", {}).get("items", ())
    ):
        (path := tmp_path / "pod" / item["path"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(config["data"][item["key"]])
    with monkeypatch.context() as patch:
        minio.bucket(patch)
        refine("run", "job.yaml", *pod["containers"][0]["args"][2:], cwd=tmp_path / "pod")
    end()
    assert refine("status", "smoke-grpo").stdout.startswith("smoke-grpo: Succeeded\n")
    refine("data", "pull", store.uri("runs/smoke-grpo/audit"), tmp_path / "audit")
    metrics = json.loads((tmp_path / "audit/report.json").read_text())["metrics"]
    assert [metrics[name]["value"] for name in ("reward", "accuracy", "one")] == [0.5, 1, 1]
    assert "audit.max_tokens was 24" in submit("--set=audit.max_tokens=9", code=2)
    assert "grpo: already done" in submit("--set=audit.max_tokens=9", "--redo=audit")
    stages = json.loads(store.read("runs/smoke-grpo/run.json"))["stages"]
    assert [stage["state"] for stage in stages.values()] == ["done", "pending"]
    assert "redo" not in str(pod_templates(made()))
    end()
    store.write(work := "runs/smoke-grpo/audit/partial/0.json", b"[]")
    record = json.loads(store.read("runs/smoke-grpo/run.json"))
    record["stages"]["audit"]["state"] = "running"
    store.write("runs/smoke-grpo/run.json", json.dumps(record).encode())
    assert "audit: will resume" in submit("--set=audit.max_tokens=9", "--redo=audit")
    assert store.read(work)
    assert len(get("pytorchjobs")["items"]) == 1


def test_a_pipeline_is_sent_with_its_stages_files_and_a_stages_own_audit_can_be_redone(
    store, tmp_path
):
    kubectl("create", "service", "clusterip", "refine-judge", "--tcp=8000")
    data = jsonl(tmp_path / "sums.jsonl", word_problems("train", 20, 0))
    own = sets(f"rl.data={data}", "warm.judge={model: m, url: 'http://refine-jugde:8000/v1'}")
    command = ("submit", ROOT / "jobs/smoke/pipeline.yaml", *own)
    assert "Did you mean 'rm.audit'" in call(*command, "--redo=rm.audti", code=2).stderr
    said = call(*command, "--redo=rm.audit").stderr
    assert "warm.judge.url: the namespace has no Service 'refine-jugde'" in said
    [config] = (each for each in made() if "data" in each)
    *_, rl = yaml.safe_load(config["data"]["job.yaml"])["stages"]
    assert rl["rewards"] == [{"model": "stage:rm"}]
    address = rl["data"]["train"][0]["path"]
    assert store.read(address.removeprefix(f"{store.uri()}/")) == data.read_bytes()
    assert "rm.audit" in json.loads(store.read("runs/smoke-pipeline/run.json"))["stages"]


def test_a_job_that_would_fail_changes_nothing(store, tmp_path):
    (typo := tmp_path / "typo.yaml").write_text("nodeSelecter: {a: b}")
    (three := tmp_path / "three.yaml").write_text("nodes: 3")
    (volume := tmp_path / "volume.yaml").write_text("volumes: [{name: a, emptyDirr: {}}]")
    good = f"data.train={jsonl(tmp_path / 'good.jsonl', word_problems('train', 20, 0))}"
    for arguments, message in [
        (sets(good, "data.eval=absent.jsonl"), "absent.jsonl"),
        (sets(good, f"model={store.uri('none')}"), "There is no model at"),
        (["--values", typo], "nodeSelecter"),
        (["--values", three], "cannot be shared by 3 ranks"),
        (["--values", volume], "emptyDirr"),
        (["--name", "My Run"], "Give --name"),
        (["--output", "runs/a"], "would be lost"),
        (["--platform", "other"], "helm install other"),
    ]:
        assert message in refine("submit", SMOKE, *arguments, code=2).stderr
    assert made() == []
    assert store.list("") == {}


def test_an_output_that_would_get_no_key_is_refused(store, minio, tmp_path):
    command = ("submit", SMOKE, "--no-check-data", "--dry-run", "--output", store.uri("runs"))
    call(*command)  # An outside store's key is the same for all.
    helm("upgrade", "refine", PLATFORM_CHART, {"store": {"runs": store.uri("runs")}})
    address = json.dumps({"data": {"AWS_ENDPOINT_URL": minio.url}})  # Nothing forwards a port here.
    kubectl("patch", "configmap", "refine-store", "-p", address)
    keys = (
        f"--from-literal=AWS_ACCESS_KEY_ID={KEY}",
        f"--from-literal=AWS_SECRET_ACCESS_KEY={SECRET}",
    )
    kubectl("create", "secret", "generic", "refine-store", *keys)
    assert "it holds all runs" in call(*command, code=2).stderr
    call(*command[:-1], store.uri("runs/a/"))
    (values := tmp_path / "values.yaml").write_text("storeSecret: aws")
    call(*command, "--values", values)


def test_a_platform_of_the_release_gets_no_job_that_would_wait_for_ever(store):
    without = '[{"op": "remove", "path": "/data/digests"}]'
    kubectl("patch", "configmap", "refine-platform", "--type=json", "-p", without)
    assert "from an earlier release" in refine("submit", SMOKE, code=2).stderr
    said = helm("install", "x", JOB_CHART, {"job": SMOKE.read_text()}, ok=False)
    assert "from an earlier release" in said


def test_status_says_why_a_queue_does_not_admit_a_job(namespace):
    values = {"job": "method: sft", "queue": "a", "launcher": "job"}
    helm("install", "x", JOB_CHART, unseen("x", values))
    name = get("jobs")["items"][0]["metadata"]["name"]
    kubectl("patch", "job", name, "-p", '{"spec": {"suspend": true}}')
    assert "quota in the queue a.\n" in call("status", "x").stdout
    said = "pod set main: resource ephemeral-storage unavailable in ClusterQueue"
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "a"}, "type": "Warning"}
    event["involvedObject"] = {"name": f"job-{name}-1f2e3", "namespace": namespace}
    kubectl("create", "-f", "-", objects=[event | {"reason": "Pending", "message": said}])
    assert f"{said}\nHave the ClusterQueue cover" in call("status", "x").stdout


def test_a_job_that_helm_installed_is_seen_too(namespace):
    helm("install", "pair", JOB_CHART, unseen("pair", {"job": SMOKE.read_text(), "queue": "a"}))
    assert "Did you mean 'pair'" in refine("status", "pari", code=2).stderr
    assert "No pod of it has a log" in refine("logs", "pair").stderr
    end()
    assert "pair: Succeeded" in refine("logs", "-f", "pair").stderr
    assert "helm uninstall pair" in refine("cancel", "pair").stderr


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        (("token: ", "token: x"), 2, "refused the login"),
        (("token: ", "token: nobody #"), 2, "cannot list resource"),
        (("server: ", "server: https://127.0.0.1:{port} #"), 175, "gave no answer"),
        (("clusters:", "clusters: 3\nother:"), 2, "names no cluster"),
    ],
)
def test_a_cluster_that_cannot_be_used(namespace, change, code, message):
    path = Path(os.environ["KUBECONFIG"])
    path.write_text(path.read_text().replace(change[0], change[1].format(port=reserve_port())))
    assert message in refine("status", code=code).stderr


def test_without_the_operators_crd_submit_says_what_to_do(store):
    crd = Path(os.environ["REFINE_CRD_DIR"], "pytorchjobs.yaml")
    kubectl("delete", "-f", crd)
    try:
        assert "--launcher job" in refine("submit", SMOKE, code=2).stderr
        refine("submit", SMOKE, "--launcher", "job")
        assert "smoke-grpo" in refine("status").stdout
    finally:
        apply_crds(crd)


def test_a_dry_run_needs_no_cluster_and_checks_for_the_pods(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    done = call("submit", SMOKE, "--dry-run")
    assert "no cluster's approval" in done.stderr
    [job] = (each for each in yaml.safe_load_all(done.stdout) if each["kind"] == "PyTorchJob")
    store = yaml.safe_load((PLATFORM_CHART / "values.yaml").read_text())["store"]
    assert job["metadata"]["annotations"]["refine/output"] == f"{store['runs']}/smoke-grpo"
    assert USUAL_SETTINGS.items() <= store.items()
    assert "names no cluster" in call("submit", SMOKE, code=2).stderr
    (values := tmp_path / "small.yaml").write_text("resources: {limits: {memory: 1Mi}}")
    said = call("submit", SMOKE, "--dry-run", "--values", values, code=2).stderr
    assert "as the pod's limit" in said


def test_a_judge_whose_service_is_not_there_gets_a_warning(store):
    kubectl("create", "service", "clusterip", "refine-judge", "--tcp=8000")
    for host, said in (("judge", "checked from the pod"), ("jugde", "Did you mean 'refine-judge'")):
        judge = sets(f"judge={{model: m, url: 'http://refine-{host}:8000/v1'}}")
        assert said in call("submit", SMOKE, "--dry-run", *judge).stderr
