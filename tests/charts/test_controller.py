"""The controller against a real API server, under its own Role. The tests play the kubelet."""

import json
import os
import threading
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from refine_core.cluster.connection import Cluster
from refine_core.cluster.controller.limits import Starts
from refine_core.cluster.controller.reconciler import Reconciler
from refine_core.cluster.status import FAILURE
from tests.helpers import call
from tests.kube import (
    JOB_CHART,
    LAUNCHERS,
    PLATFORM_CHART,
    as_pod,
    get,
    helm,
    kubectl,
    pod_templates,
    render,
    unseen,
    until,
)

pytestmark = pytest.mark.real
NUMBERS = count()
LONG_AGO = "2001-01-01T00:00:00Z"


@pytest.fixture
def start(namespace, tmp_path, monkeypatch):
    """Gives a function that starts a controller, with only the rights that the chart gives it."""
    objects = render(PLATFORM_CHART, "refine")
    own = [o for o in objects if o["metadata"]["name"] == "refine-controller"]
    rights = [o for o in own if o["kind"] in ("ServiceAccount", "Role", "RoleBinding")]
    rights[-1]["subjects"][0]["namespace"] = namespace
    kubectl("create", "-f", "-", objects=rights)
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    config["users"][0]["user"]["token"] = kubectl("create", "token", "refine-controller").strip()
    (path := tmp_path / "controller").write_text(yaml.safe_dump(config))

    def new():
        with monkeypatch.context() as patch:
            patch.setenv("KUBECONFIG", str(path))
            return Reconciler(Cluster(None), "refine")

    return new


class Job:
    def __init__(self, name="x", launcher="job", **values):
        objects = render(JOB_CHART, name, job="method: sft", launcher=launcher, **values)
        [self._own] = (o for o in objects if o["kind"].lower() == launcher)
        self.name, self._template = self._own["metadata"]["name"], pod_templates(objects)[0]
        if launcher == "trainjob":
            [runtime] = (o for o in objects if o["kind"] == "TrainingRuntime")
            spec = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
            metadata = {"name": f"{self.name}-node-0"}
            objects += [{"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata}]
            objects[-1]["spec"] = spec
        kubectl("create", "-f", "-", objects=objects)

    def get(self):
        return get(self._own["kind"], self.name)

    def failure(self):
        return self.get()["metadata"]["annotations"].get(FAILURE)

    def deadline(self):
        if self._own["kind"] == "PyTorchJob":
            return self.get()["spec"]["runPolicy"]["activeDeadlineSeconds"]
        return get("jobs")["items"][0]["spec"]["activeDeadlineSeconds"]

    def pod(self, node=0, machine="a", port=1, sidecar=False, **status):
        pod = as_pod(json.loads(json.dumps(self._template)), name := f"p{next(NUMBERS)}")
        pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"] = str(node)
        pod["spec"] |= {"nodeName": machine, "restartPolicy": "Never"}
        pod["spec"]["containers"][0]["ports"][0]["containerPort"] = port
        if sidecar:  # A mesh puts its proxy first, so that it starts first.
            same = {key: pod["spec"]["containers"][0][key] for key in ("image", "securityContext")}
            pod["spec"]["containers"].insert(0, same | {"name": "proxy"})
        kubectl("create", "-f", "-", objects=[pod])
        report(name, **status)
        return name


def report(pod, **status):
    patch = json.dumps({"status": status})
    kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", patch)


def end(pod, code, phase="Failed", **more):
    own = {"name": get("pod", pod)["spec"]["containers"][-1]["name"], "image": "a", "imageID": "a"}
    own |= {"ready": False, "restartCount": 0, "state": {"terminated": {"exitCode": code, **more}}}
    report(pod, phase=phase, containerStatuses=[own])


def restart(controller, job, code=175, **more):
    pod = job.pod(phase="Running")
    controller.reconcile_all()
    end(pod, code, **more)
    controller.reconcile_all()
    controller.reconcile_all()


@contextmanager
def runner(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"port": server.server_port, "phase": "Running", "podIP": "127.0.0.1"}
        server.shutdown()


def metrics(controller):
    (registry := CollectorRegistry()).register(controller.collector)
    return [line for line in generate_latest(registry).decode().splitlines() if line[0] != "#"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_start_in_vain_too_many_fails_the_job_whichever_controller_counts(start, launcher):
    job = Job(launcher=launcher, maxRestarts=1)
    restart(start(), job, 143)
    assert (job.failure(), job.deadline()) == (None, 14 * 24 * 3600)
    restart(start(), job, message="a\nError: The store is away.\n")
    assert "started 2 times in a row" in job.failure()
    assert job.failure().endswith("ended with code 175. The store is away.")
    assert job.deadline() == 1


@pytest.mark.parametrize(
    ("answer", "node", "expected"),
    [
        (b'{"has_stored": true}', 0, 0),
        (b'{"has_stored": true}', 1, 1),
        (b'{"has_stored": false}', 0, 1),
        (b"[]", 0, 1),
        (b"<html>", 0, 1),
    ],
)
def test_only_stored_work_starts_the_count_anew(start, answer, node, expected):
    controller, job = start(), Job()
    restart(controller, job)
    with runner(answer) as alive:
        pod = job.pod(node, **alive)
        controller.reconcile_all()
    assert Starts.of(job.get()).count == expected
    end(pod, 143)
    controller.reconcile_all()
    assert Starts.of(job.get()).count == expected * (2 - node)


def test_what_is_no_start_in_vain(start):
    job = Job(maxRestarts=0)
    end(job.pod(), 175)  # While no controller ran.
    other, controller = Job("other", maxRestarts=0, platform="theirs"), start()
    restart(controller, other)
    restart(controller, job, 3)
    unplaced = job.pod(machine=None)
    controller.reconcile_all()
    kubectl("delete", "pod", unplaced)
    controller.reconcile_all()
    assert (job.failure(), other.failure()) == (None, None)
    restart(controller, job)
    assert job.failure()


def test_a_pod_that_came_and_went_between_two_looks_is_counted_with_its_cause(start, request):
    controller, job = start(), Job(launcher="pytorchjob", nodes=2, maxRestarts=0)
    request.addfinalizer(controller.pods.start_watching().set)

    def watched():
        return [pod["status"]["phase"] for pod in [*controller.pods._watched.values()]]

    first, second = job.pod(1), job.pod(0)
    until(lambda: len(watched()) == 2)
    end(first, 137, reason="OOMKilled")
    end(second, 175, message="Error: Node 1 is gone.")
    kubectl("delete", "pod", first, second)
    until(lambda: watched() == ["Failed", "Failed"])
    controller.reconcile_all()
    assert "ran out of memory" in job.failure()


@pytest.mark.parametrize("came", [False, True])
def test_a_failure_says_what_held_a_peer_up_unless_it_came(start, came):
    controller, job = start(), Job(nodes=2, maxRestarts=0)
    full = {"type": "PodScheduled", "status": "False", "message": "all are full"}
    first, second = job.pod(phase="Running"), job.pod(1, machine=None, conditions=[full])
    controller.reconcile_all()
    kubectl("delete", "pod", second)
    if came:
        job.pod(1, phase="Running")
    controller.reconcile_all()
    end(first, 175)
    controller.reconcile_all()
    assert ("all are full" in job.failure()) is not came


def test_a_pod_may_wait_for_a_node_but_not_on_one(start):
    controller, job = start(), Job()

    def scheduled(status):
        return [{"type": "PodScheduled", "status": status, "lastTransitionTime": LONG_AGO}]

    job.pod(machine=None, conditions=scheduled("False"))
    job.pod(conditions=scheduled("True"), phase="Running")
    controller.reconcile_all()
    assert job.failure() is None
    job.pod(conditions=scheduled("True"))
    controller.reconcile_all()
    assert "had a node for 30 min 00 s and did not start" in job.failure()
    kubectl("patch", "job", job.name, "-p", '{"spec": {"activeDeadlineSeconds": 99}}')
    controller.reconcile_all()
    assert job.deadline() == 1


def test_a_sidecar_neither_hides_the_runner_nor_holds_its_node(start):
    controller, job = start(), Job()
    restart(controller, job)
    with runner(b'{"has_stored": true}') as alive:
        pod = job.pod(sidecar=True, **alive)
        controller.reconcile_all()
    assert Starts.of(job.get()).count == 0
    end(pod, 2, "Running", finishedAt=job.get()["metadata"]["creationTimestamp"])
    controller.reconcile_all()
    assert job.failure() is None
    end(job.pod(sidecar=True), 2, "Running", finishedAt=LONG_AGO, message="Error: No rows.")
    controller.reconcile_all()
    assert "sidecar" in job.failure()
    assert job.failure().endswith("ended with code 2. No rows.")


@pytest.mark.parametrize("answers", [False, True])
def test_a_failure_says_so_if_the_controller_never_reached_the_job(start, answers):
    controller, job = start(), Job(maxRestarts=0)
    with runner(b'{"has_stored": false}') as alive:
        pod = job.pod(startTime=LONG_AGO, **alive)
        if answers:
            controller.reconcile_all()
    controller.reconcile_all()
    end(pod, 143)
    controller.reconcile_all()
    assert ("never reached" in job.failure()) is not answers


def test_a_job_that_is_given_up_as_its_queue_evicts_it_has_failed_at_once(start):
    controller, job = start(), Job(maxRestarts=0, queue="a")
    kubectl("patch", "job", job.name, "-p", '{"spec": {"suspend": true}}')
    restart(controller, job, 143)
    assert 'refine_job_state{run="x",state="Failed"} 1.0' in metrics(controller)
    assert job.deadline() == 1


@pytest.mark.parametrize("launcher", ["job", "pytorchjob"])
def test_helm_can_apply_a_job_again_that_was_given_up(start, launcher):
    values = unseen("x", {"job": "method: sft", "launcher": launcher})
    helm("install", "x", JOB_CHART, values)
    controller, [job] = start(), get(f"{launcher}s")["items"]
    kubectl("annotate", launcher, name := job["metadata"]["name"], f"{FAILURE}=Given up.")
    controller.reconcile_all()
    failing = {"type": "FailureTarget" if launcher == "job" else "Failed", "status": "True"}
    patch = json.dumps({"status": {"conditions": [failing]}})
    kubectl("patch", launcher, name, "--subresource=status", "--type=merge", "-p", patch)
    controller.reconcile_all()
    helm("upgrade", "x", JOB_CHART, values)
    assert get(launcher, name)["metadata"]["annotations"][FAILURE] == "Given up."


def test_the_metrics_follow_a_job_from_its_first_second_to_its_cancel(start):
    controller, job = start(), Job(launcher="pytorchjob", nodes=2, gpusPerNode=4)
    broken = Job("broken")
    kubectl("annotate", "job", broken.name, "refine/starts=no")
    controller.reconcile_all()
    assert 'refine_job_state{run="x",state="Waiting"} 1.0' in metrics(controller)
    job.pod(1, machine=None)
    pod = job.pod(phase="Running")
    controller.reconcile_all()
    assert {'refine_job_gpus{run="x"} 4.0', 'refine_job_pods{run="x"} 1.0'} <= {
        *metrics(controller)
    }
    end(pod, 3)
    failed = {"type": "Failed", "status": "True", "lastTransitionTime": LONG_AGO}
    patch = json.dumps({"status": {"conditions": [failed]}})
    kubectl("patch", "pytorchjob", job.name, "--subresource=status", "--type=merge", "-p", patch)
    controller.reconcile_all()
    assert {
        'refine_job_state{run="x",state="Waiting"} 0.0',
        'refine_job_state{run="x",state="Failed"} 1.0',
        'refine_job_gpus{run="x"} 0.0',
        'refine_job_exit_code{run="x"} 3.0',
        'refine_job_end_timestamp_seconds{run="x"} 9.783072e+08',
    } <= {*metrics(controller)}
    kubectl("delete", "pod", "--all", "--force")
    call("cancel", "x")
    controller.reconcile_all()
    assert metrics(controller) == []


def test_a_policy_is_deleted_once_its_job_and_its_pods_are_gone(start, monkeypatch):
    def policies_after_a_round():
        controller.reconcile_all()
        return sorted(each["metadata"]["name"] for each in get("networkpolicies")["items"])

    controller, jobs = start(), [Job(name) for name in ("gone", "queued", "saving")]
    gone, queued, saving = jobs
    saving.pod(phase="Running")
    kubectl("delete", "job", gone.name, saving.name)
    assert policies_after_a_round() == [job.name for job in jobs]
    monkeypatch.setattr("refine_core.cluster.controller.reconciler._POLICY_LEAD", timedelta())
    assert policies_after_a_round() == [queued.name, saving.name]
