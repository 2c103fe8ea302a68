"""States that a one-node cluster without operators does not get into."""

import pytest

from refine_core.cluster.status import FAILURE, Status, diagnose, node_of


def job(kind="PyTorchJob", *conditions, spec=None, labels=None):
    metadata = {
        "name": "a",
        "uid": "1",
        "labels": labels or {},
        "annotations": {"refine/nodes": "2"},
    }
    metadata["creationTimestamp"] = "2999-01-01T00:00:00Z"
    holding = [{"type": name, "status": "True", "message": "so it is"} for name in conditions]
    status = {"status": {"conditions": holding}} if holding else {}
    return {"kind": kind, "metadata": metadata, "spec": spec or {}, **status}


def pod(phase, state=None, **status):
    own = [{"name": "pytorch", "image": "r/refine:1", "state": state}] if state else []
    spec = {"containers": [{"name": "pytorch"}]}
    status |= {"phase": phase, "containerStatuses": own}
    return {"metadata": {"name": "p", "uid": "2"}, "spec": spec, "status": status}


def ended(code, **more):
    return pod("Failed", {"terminated": {"exitCode": code, **more}})


def test_the_cause_of_a_failure_is_not_taken_from_a_pod_that_was_stopped_for_it():
    pods = [ended(2, message="step 1\nError: No column `gold`.\nName one.\n"), ended(143)]
    reason = "The pod p ended with code 2. No column `gold`.\nName one."
    assert diagnose(job("Job", "FailureTarget"), pods, []) == Status("Failed", reason, 2)
    assert diagnose(job("TrainJob", "Failed"), [], []) == Status("Failed", "so it is", 1)


def test_the_controllers_cause_or_the_deadline_explains_a_failure_that_no_pod_does():
    failed = job("TrainJob", "Failed")
    failed["metadata"]["annotations"]["refine/deadline-seconds"] = "7200"
    assert diagnose(failed, [], []).reason == "so it is"
    failed["metadata"]["creationTimestamp"] = "2001-01-01T00:00:00Z"
    assert "its deadline of 2 h 00 min" in diagnose(failed, [ended(143)], []).reason
    assert diagnose(failed, [ended(3)], []).exit_code == 3
    failed["metadata"]["annotations"][FAILURE] = "Given up."
    assert diagnose(failed, [ended(128)], []) == Status("Failed", "Given up.", 1)


@pytest.mark.parametrize(("rank", "node"), [({"value": "3"}, 3), ({"valueFrom": {}}, 2)])
def test_a_workers_node_is_one_more_only_beside_a_master(rank, node):
    worker, own = pod("Running"), {"replica-type": "worker", "replica-index": "2"}
    worker["metadata"]["labels"] = {f"training.kubeflow.org/{k}": v for k, v in own.items()}
    worker["spec"]["containers"][0]["env"] = [{"name": "PET_NODE_RANK"} | rank]
    assert node_of(worker) == node


EVICTED = ended(143)
EVICTED["status"]["conditions"] = [
    {"type": "DisruptionTarget", "status": "True", "message": "drain"}
]
KEYLESS = {"reason": "CreateContainerConfigError", "message": 'secret "a-job-keys" not found'}
SILENT = {"involvedObject": {"uid": "2"}, "reason": "Unhealthy", "message": "deadline exceeded"}
CRASHING = {"name": "rollouts", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}
CRASHING["lastState"] = {"terminated": {"exitCode": 1, "message": "a\nno such model"}}
REFUSED = {"involvedObject": {"name": "a-node-0"}, "reason": "FailedCreate", "message": "quota"}
UNMOUNTED = {"involvedObject": {"uid": "2"}, "reason": "FailedMount", "message": "no claim"}
UNPLACED = {"involvedObject": {"uid": "2"}, "reason": "FailedScheduling", "message": "all are full"}
UNSTARTED = {"involvedObject": {"name": "a-master-0"}, "reason": "Failed", "message": "old driver"}
STRANDED = pod("Running")
STRANDED["metadata"]["deletionTimestamp"] = "2001-01-01T00:00:00Z"
QUEUED = job(spec={"runPolicy": {"suspend": True}}, labels={"kueue.x-k8s.io/queue-name": "q"})


@pytest.mark.parametrize(
    ("own", "pods", "events", "state", "reason"),
    [
        (job(), [], [], "Waiting", "starting"),
        (job("PyTorchJob", "Restarting"), [], [UNSTARTED], "Restarting", "old driver"),
        (job(), [pod("Running"), STRANDED], [], "Waiting", "kubectl delete pod p --force"),
        (QUEUED, [], [], "Waiting", "quota in the queue q"),
        (job("TrainJob"), [], [REFUSED], "Waiting", "cannot be made: quota"),
        (job(), [pod("Pending")], [UNMOUNTED], "Waiting", "no claim"),
        (job(), [pod("Pending")], [UNPLACED], "Waiting", "Its pods are starting."),
        (job(), [pod("Pending")], [UNPLACED, UNMOUNTED], "Waiting", "no claim"),
        (
            job(),
            [pod("Pending", {"waiting": {"reason": "ImagePullBackOff"}})],
            [],
            "Waiting",
            "r/refine:1",
        ),
        (job(), [pod("Running", initContainerStatuses=[CRASHING])], [], "Waiting", "no such model"),
        (
            job("Job"),
            [ended(137, reason="OOMKilled"), ended(175)],
            [],
            "Restarting",
            "out of memory",
        ),
        (job("Job"), [pod("Failed", reason="Evicted", message="disk")], [], "Restarting", "disk"),
        (job(), [pod("Pending", {"waiting": KEYLESS})], [], "Waiting", "waits for its keys"),
        (job("Job"), [EVICTED], [], "Restarting", "was evicted: drain"),
        (job("Job"), [ended(137)], [SILENT], "Restarting", "no longer answered"),
        (job("Job"), [ended(137)], [SILENT | {"message": "refused"}], "Restarting", "code 137"),
        (job("PyTorchJob", "Restarting"), [pod("Running")], [], "Restarting", "so it is"),
        (job("Job"), [ended(143), pod("Running"), pod("Running")], [REFUSED], "Running", ""),
    ],
)
def test_a_job_that_has_not_ended(own, pods, events, state, reason):
    found = diagnose(own, pods, events)
    assert (found.state, found.exit_code) == (state, None)
    assert reason in found.reason
