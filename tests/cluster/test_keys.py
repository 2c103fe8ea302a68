"""A platform that the release installed is upgraded. Then real pods try what their keys allow."""

import io
import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

from tests import kube
from tests.charts.tools import acting_as
from tests.cluster.conftest import SMALL
from tests.cluster.tools import GRPO, PATIENCE, eventually, pods
from tests.helpers import ROOT, lines, refine, sets
from tests.kube import get, kubectl
from tests.promises.release import ARCHIVE, COMMIT

pytestmark = pytest.mark.cluster
ADA = {"kind": "ServiceAccount", "name": "ada"}
TRIES = """
import json, os
from minio import MinioAdmin
from minio.credentials import EnvAWSProvider
from refine_core.storage.s3 import S3Store

def tries():
    runs, address = S3Store("s3://runs"), os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
    admin = MinioAdmin(endpoint=address, credentials=EnvAWSProvider(), secure=False)
    attempts = {
        "read": lambda: json.loads(runs.read("stored/run.json")),
        "write its own": lambda: runs.write("store/note", b""),
        "write": lambda: runs.write("stored/run.json", b""),
        "delete": lambda: runs.delete("stored"),
        "list users": admin.user_list,
        "add a user": lambda: admin.user_add("another", "another-secret"),
    }
    allowed = []
    for name, attempt in attempts.items():
        try:
            attempt()
            allowed.append(name)
        except Exception as error:
            assert "AccessDenied" in str(error), error
    print("Allowed:", allowed, flush=True)

def reward(completions, **_):
    tries()
    return list(range(len(completions)))
"""


def install(chart, **more):
    off = {"prometheus": {"enabled": False}, "grafana": {"enabled": False}}
    values = off | {"minio": {"resources": SMALL, "volume": {"size": "5Gi"}}} | more
    flags = ("--install", "--wait", f"--timeout={PATIENCE}s")
    given = yaml.safe_load(Path(os.environ["REFINE_TEST_VALUES"]).read_text())
    known = yaml.safe_load((chart / "values.yaml").read_text())  # The release's chart has fewer.
    for key in given.keys() & known.keys():
        values[key] = given[key] | values[key] if key in values else given[key]
    kube.helm("upgrade", "refine", chart, values, *flags)


def released_secrets():
    return [each["data"] for each in get("secrets", "refine-store", "refine-api-key")["items"]]


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """Gives the folder of a job that the release's code stopped, whose run is in the store."""
    for name in ("REFINE_TEST_KUBECONFIG", "REFINE_TEST_VALUES"):
        if not os.environ.get(name):
            pytest.skip(f"{name} is not set")
    command = ["git", "archive", COMMIT, "charts/refine-platform"]
    packed = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if packed.returncode:
        pytest.skip(f"this checkout lacks the commit {COMMIT}")
    folder = tmp_path_factory.mktemp("released")
    for content in (packed.stdout, ARCHIVE.read_bytes()):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        namespace = kube.enter_namespace(os.environ["REFINE_TEST_KUBECONFIG"], folder / "k", patch)
        try:
            install(folder / "charts/refine-platform")
            refine("data", "push", folder / "sft-lora/run", "s3://runs/stored")
            before = released_secrets()
            refine("data", "push", folder / "sft-lora/base", "s3://data/base")
            server = {"model": "s3://data/base", "engine": "transformers", "resources": SMALL}
            install(kube.PLATFORM_CHART, models={"base": server}, submitters=[ADA])
            assert released_secrets() == before
            yield folder / "sft-lora"
        finally:
            print(kubectl("get", "pods,events"))
            kubectl("delete", "namespace", namespace, "--wait=false")


def test_the_releases_run_resumes_and_finishes(upgraded, values, tmp_path):
    kubectl("create", "serviceaccount", "ada")
    with acting_as("ada", tmp_path):  # With the submitters' Role, and no other.
        refine("submit", "job.yaml", "--launcher=job", *values(), cwd=upgraded)
        assert "sft: resuming after step 4\n" in refine("logs", "-f", "stored").stdout
        refine("data", "pull", "s3://runs/stored", tmp_path / "run")
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert [stage["state"] for stage in stages.values()] == ["done", "done"]
    now, then = (
        [row["loss"] for row in lines(folder / "sft/metrics.jsonl")]
        for folder in (tmp_path / "run", upgraded / "after")
    )
    assert now == pytest.approx(then, rel=1e-3)


def test_a_model_servers_key_only_reads(upgraded):
    script = ("python", "-c", f"{TRIES}\ntries()")
    assert kubectl("exec", "deployment/refine-base", "--", *script) == "Allowed: ['read']\n"
    said = kube.run("helm", "test", "refine", "--logs", f"--timeout={PATIENCE}s")
    assert "ok      the model servers' key only reads" in said


def test_a_reward_file_can_neither_harm_another_run_nor_manage_the_store(
    upgraded, values, tmp_path
):
    """Its output, `store`, is the start of the other's name."""
    (tmp_path / "mine.py").write_text(TRIES)
    own = sets("grpo.rewards=mine.py:reward", "grpo.max_steps=1", "grpo.soft_punish_cache=0")
    own += ["--name=store", "--launcher=job", "--no-check-data"]
    refine("submit", GRPO, *own, *values(), cwd=tmp_path)
    log = refine("logs", "-f", "store").stdout.splitlines()
    assert {line for line in log if "Allowed" in line} == {"Allowed: ['read', 'write its own']"}
    refine("data", "pull", "s3://runs/stored/run.json", tmp_path / "kept.json")
    assert json.loads((tmp_path / "kept.json").read_text())["job"]["name"] == "stored"
    workload = pods("store")[0]["metadata"]["labels"]["refine/workload"]
    refine("cancel", "store")
    removed = f"Removed the key of {workload}."
    eventually(lambda: removed in kubectl("logs", "deployment/refine-minio", "-c", "issuer"))
    eventually(lambda: f"{workload}-job-keys" not in kubectl("get", "secrets"))


def test_a_job_whose_output_is_within_another_run_fails_with_the_cause(upgraded):
    values = {"job": GRPO.read_text(), "launcher": "job", "resources": SMALL}
    kube.helm("install", "within", kube.JOB_CHART, values | {"output": "s3://runs/stored/sft"})
    said = refine("logs", "-f", "within", code=2).stdout
    assert "it overlaps the run at s3://runs/stored." in said
