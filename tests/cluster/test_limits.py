"""Each way to hold GPUs for ever ends in a failed job, with limits of seconds in place of hours."""

import json
from datetime import datetime

import pytest

from refine_core.cluster.controller.limits import Starts
from refine_core.cluster.status import end_condition, has_ended
from tests.cluster.operator import Operator
from tests.cluster.tools import GRPO, SFT, ask_prometheus, eventually, following, pods, status_with
from tests.helpers import lines, refine, sets
from tests.kube import LAUNCHERS, get, kubectl

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("platform", "operator")]
REWARD = """\
import os, time
def reward(completions, **_):
    {}
    return [len(set(c[0]['content'])) for c in completions]
"""
OVERHEAD = 300
"""Seconds that a start may take beyond its limit on busy cores: to load, to end, to be replaced."""


@pytest.fixture(scope="module")
def operator(platform):
    with Operator():
        yield


@pytest.fixture
def submit(values, tmp_path):
    names = []

    def send(name, launcher, *settings, reward=None, **more):
        job = GRPO if reward else SFT
        if reward:
            (tmp_path / "mine.py").write_text(REWARD.format(reward))
            settings += ("grpo.rewards=mine.py:reward",)
        flags = [f"--name={name}", f"--launcher={launcher}", "--no-check-data", *sets(*settings)]
        refine("submit", job, *flags, *values(**{"maxRestarts": 1} | more), cwd=tmp_path)
        names.append(name)

    yield send
    for name in set(names):
        refine("cancel", name)


def workload(name):
    [job] = get("pytorchjobs,trainjobs,jobs", "-l", f"app.kubernetes.io/instance={name}")["items"]
    return job


def failure(name, starts, seconds):
    """What `status` says once the job has failed after so many starts, and let go of its pods."""
    said, job = status_with(name, "Failed"), workload(name)
    eventually(lambda: all(map(has_ended, pods(name))))
    began, ended = job["metadata"]["creationTimestamp"], end_condition(job)["lastTransitionTime"]
    took = (datetime.fromisoformat(ended) - datetime.fromisoformat(began)).total_seconds()
    stated = max(1, starts) * seconds
    print(f"{name}: failed after {took:.0f} s, where its limits add up to {stated} s\n{said}")
    assert stated - 1 <= took <= stated + max(1, starts) * OVERHEAD
    assert Starts.of(job).count == starts
    return said


def running_pod(name, but=()):
    def look():
        new = (pod for pod in pods(name) if pod["metadata"]["uid"] not in but)
        return next((pod for pod in new if pod["status"]["phase"] == "Running"), None)

    return eventually(look)


def evict(pod):
    about = {key: pod["metadata"][key] for key in ("name", "namespace")}
    body = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": about})
    path = "/api/v1/namespaces/{namespace}/pods/{name}/eviction".format(**about)
    kubectl("create", "--raw", path, "-f", "-", text=body)


def test_a_pod_that_never_starts(submit, platform):
    for launcher in LAUNCHERS:
        image = {"name": "absent", "pullPolicy": "Never"}
        submit(f"absent-{launcher}", launcher, image=image, startSeconds=15, nodes=2)
    url = platform.url("prometheus", 9090)
    for launcher in LAUNCHERS:
        said = failure(name := f"absent-{launcher}", 0, 15)
        assert "had a node for 15 s and did not start" in said
        assert "was not found, or may not be pulled" in said
        alert = f'ALERTS{{alertname="RefineRunFailed", run="{name}"}}'
        eventually(lambda alert=alert: ask_prometheus(url, "query", query=alert))


def test_every_launcher_has_a_deadline(submit):
    for launcher in LAUNCHERS:
        submit(f"late-{launcher}", launcher, deadlineSeconds=15, nodeSelector={"pool": "none"})
    for launcher in LAUNCHERS:
        assert "reached its deadline of 15 s" in failure(f"late-{launcher}", 0, 15)


def test_a_peer_that_never_joins(submit):
    for launcher in LAUNCHERS:
        own = {"matchLabels": {"app.kubernetes.io/instance": f"alone-{launcher}"}}
        apart = [{"labelSelector": own, "topologyKey": "kubernetes.io/hostname"}]
        affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
        submit(f"alone-{launcher}", launcher, nodes=2, joinSeconds=10, affinity=affinity)
    for launcher in LAUNCHERS:
        said = failure(f"alone-{launcher}", 2, 10)
        assert "started 2 times in a row and stored nothing new" in said
        assert "did not join within 10 s" in said or "Cannot reach node 0" in said
        assert "Another pod was held up. No node has room for it" in said


def test_a_memory_kill_during_each_load(submit):
    small = {"requests": {"cpu": "10m"}, "limits": {"memory": "24Mi"}}
    for launcher in ("job", "pytorchjob"):
        submit(f"big-{launcher}", launcher, resources=small)
    for launcher in ("job", "pytorchjob"):
        assert "ran out of memory" in failure(f"big-{launcher}", 2, 0)


@pytest.mark.parametrize("launcher", ["job", "pytorchjob"])
def test_an_eviction_during_each_load(submit, launcher):
    submit("evicted", launcher, reward="time.sleep(3600)")
    evict(first := running_pod("evicted"))
    # The count is in the job, and not in the controller.
    eventually(lambda: Starts.of(workload("evicted")).count == 1)
    kubectl("rollout", "restart", "deployment/refine-controller")
    kubectl("rollout", "status", "deployment/refine-controller", "--timeout=30m")
    evict(running_pod("evicted", but=[first["metadata"]["uid"]]))
    assert "was evicted" in failure("evicted", 2, 0)


def test_a_store_that_stays_away_and_the_run_is_not_lost(submit, tmp_path):
    steps = ("grpo.max_steps=10000", "checkpoint.every_steps=2")
    away = {"REFINE_STORE_RETRY_SECONDS": 10, "OMP_NUM_THREADS": 1}
    submit("cut", "job", *steps, reward="time.sleep(1)", env=away)
    eventually(lambda: Starts.of(workload("cut")).since)
    kubectl("scale", "deployment/refine-minio", "--replicas=0")
    try:
        said = failure("cut", 2, 10)
    finally:
        kubectl("scale", "deployment/refine-minio", "--replicas=1")
        kubectl("rollout", "status", "deployment/refine-minio", "--timeout=30m")
    assert "The store at http://refine-minio" in said
    submit("cut", "job", *steps, reward="time.sleep(1)", env=away)
    with following("cut", tmp_path / "log") as wait:
        assert wait("grpo: resuming after step") is None


def test_a_rank_that_hangs_in_a_reward(submit):
    hang = "while os.environ.get('RANK') == '1': time.sleep(1)"
    submit("hung", "job", reward=hang, nodes=2, stallSeconds=60)
    said = failure("hung", 2, 60)
    assert "stood still" in said
    assert "mine.py" in said
    first, second = (refine("logs", "hung", "--node", node).stdout for node in (0, 1))
    assert "rank 0" in first.lower()
    assert "in all_gather" in first
    assert "rank 1" in second.lower()
    assert 'mine.py", line 3 in reward' in second


def test_a_runner_that_is_frozen_itself(submit):
    short = "checkpoint.grace_seconds=1"
    submit("frozen", "job", short, reward="time.sleep(3600)", stallSeconds=40, maxRestarts=0)
    name = running_pod("frozen")["metadata"]["name"]
    eventually(lambda: refine("logs", "frozen").stdout)
    freeze = (
        'for p in /proc/[0-9]*; do grep -qa "^run$" -z $p/cmdline && kill -STOP ${p#/proc/}; done'
    )
    kubectl("exec", name, "--", "sh", "-c", freeze, ok=None)
    assert "no longer answered" in failure("frozen", 1, 90)


def test_a_slow_job_that_is_evicted_again_and_again_is_left_alone(submit, tmp_path):
    """It outlasts its startSeconds and stallSeconds, and restarts more often than maxRestarts."""
    steps = ("grpo.max_steps=8", "checkpoint.every_steps=1")
    submit("slow", "pytorchjob", *steps, reward="time.sleep(12)", stallSeconds=60, startSeconds=90)
    for _ in range(3):
        made = Starts.of(workload("slow")).since
        eventually(lambda made=made: Starts.of(workload("slow")).since > made)
        evict(running_pod("slow"))
    status_with("slow", "Succeeded")
    refine("data", "pull", "s3://runs/slow/grpo/metrics.jsonl", tmp_path)
    assert [row["step"] for row in lines(tmp_path / "metrics.jsonl")] == [*range(1, 9)]
