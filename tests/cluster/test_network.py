"""The platform and its jobs work under their policies, and a stranger is kept out.

The test cluster's CNI enforces no policy, so `enforcer.py` does. The tests run in this order.
"""

import json

import pytest

from tests.cluster.conftest import SMALL
from tests.cluster.tools import PATIENCE, SFT, ask_prometheus, eventually, following, pods
from tests.helpers import refine, sets
from tests.kube import get, kubectl, run

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("enforcer")]
LISTENING = """
import json
rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]
print(json.dumps([row[1] for row in rows if row[3] == "0A"]))
"""
REACHED = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
def answers(where):
    with socket.socket() as own:
        own.settimeout(5)
        return own.connect_ex(tuple(where)) == 0
targets = json.loads(sys.argv[1])
with ThreadPoolExecutor(len(targets)) as pool:
    print(json.dumps([n for n, ok in zip(targets, pool.map(answers, targets.values())) if ok]))
"""


@pytest.fixture(scope="module")
def enforcer(platform):
    if not platform.guards:
        pytest.skip("the tests do not run in the closed network of a one-node cluster")
    eventually(lambda: platform.guards(address_of("minio")))
    yield
    platform.install()  # Without the model server.


@pytest.fixture
def submit(values):
    names = []

    def send(name, steps):
        own = sets("resources.nodes=2", f"sft.max_steps={steps}")
        flags = (f"--name={name}", "--launcher=job", "--no-check-data", *own, *values())
        refine("submit", SFT, *flags)
        names.append(name)

    yield send
    for name in names:
        if get("jobs", "-l", f"app.kubernetes.io/instance={name}")["items"]:
            refine("cancel", name)


@pytest.fixture
def stranger(platform):
    """A pod in the platform's namespace that belongs to no job."""
    spec = get("deployment", "refine-controller")["spec"]["template"]["spec"]
    container = {key: spec["containers"][0][key] for key in ("name", "image", "securityContext")}
    own = {"securityContext": spec["securityContext"], "terminationGracePeriodSeconds": 0}
    own["containers"] = [container | {"command": ["sleep", "infinity"], "resources": SMALL}]
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "stranger"}, "spec": own}
    kubectl("create", "-f", "-", objects=[pod])
    kubectl("wait", "pod/stranger", "--for=condition=Ready", f"--timeout={PATIENCE}s")
    yield "stranger"
    kubectl("delete", "pod", "stranger")


def python_in(pod, *arguments):
    return json.loads(kubectl("exec", pod, "--", "python", "-c", *arguments))


def address_of(part):
    found = pods("refine", f"app.kubernetes.io/component={part}")
    [pod] = (each for each in found if "deletionTimestamp" not in each["metadata"])
    return pod["status"]["podIP"]


def scraped(url, pod):
    return ask_prometheus(url, "query", query=f'max_over_time(up{{pod=~"{pod}"}}[1h]) == 1')


def test_a_job_its_model_server_prometheus_and_helm_test_work(platform, submit, tmp_path):
    submit("guarded", 4)
    with following("guarded", tmp_path / "log") as wait:
        assert wait() == 0
    platform.install(inference={"model": "s3://runs/guarded/sft/model"})
    checked = run("helm", "test", "refine", "--logs", f"--timeout={PATIENCE}s")
    assert "ok      http://refine-inference:8000/v1" in checked
    url = platform.url("prometheus", 9090)
    for pod in ("guarded-.*", "refine-inference-.*", "refine-minio-.*", "refine-controller-.*"):
        eventually(lambda pod=pod: scraped(url, pod))


def test_a_stranger_is_kept_out_and_a_cancelled_job_still_saves(submit, stranger, tmp_path):
    submit("long", 100_000)
    with following("long", tmp_path / "log") as wait:
        wait("sft steps: ")
        [first] = pods("long", "batch.kubernetes.io/job-completion-index=0")
        [second] = pods("long", "batch.kubernetes.io/job-completion-index=1")
        listening = python_in(first["metadata"]["name"], LISTENING)
        ranks = {
            f"node 0 on {port}": (first["status"]["podIP"], port)
            for port in (int(each.partition(":")[2], 16) for each in listening)
        }
        assert len(ranks) >= 3  # The metrics, torch's store, and gloo.
        parts = {"minio": 9000, "inference": 8000, "prometheus": 9090, "controller": 9400}
        targets = ranks | {part: (address_of(part), port) for part, port in parts.items()}

        def reaches(pod, expected):
            eventually(lambda: set(python_in(pod, REACHED, json.dumps(targets))) == expected)

        reaches(second["metadata"]["name"], {*ranks, "minio", "inference"})
        as_a_job = {"app.kubernetes.io/name": "refine-job", "refine/platform": "refine"}
        as_a_job["refine/workload"] = "another"
        kubectl("label", "pod", stranger, *map("=".join, as_a_job.items()))
        reaches(stranger, {"minio", "inference"})
        kubectl("label", "pod", stranger, *(f"{key}-" for key in as_a_job))
        reaches(stranger, set())

        refine("cancel", "long")
        wait("sft: stopped with step")
    assert get("networkpolicies", "-l", "app.kubernetes.io/instance=long")["items"] == []
