"""What a job is doing, or why it waits or has failed, from its objects alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from refine_core.cluster.connection import Object
from refine_core.cluster.workloads import nodes_of, operator_missing
from refine_core.telemetry.progress import duration

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STARTING = ("ContainerCreating", "PodInitializing")
_SUCCESS = ("Succeeded", "Complete", "SuccessCriteriaMet")
_FAILED = ("Failed", "FailureTarget")
_OPERATOR_SECONDS = 20
_OVERDUE_SECONDS = 30

FAILURE = "refine/failure"
"""The annotation in which the controller says why it fails a job."""

State = Literal["Waiting", "Running", "Restarting", "Succeeded", "Failed"]


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    exit_code: int | None = None
    """The job's, once it has ended."""


def diagnose(job: Object, pods: Sequence[Object], warnings: Sequence[Object]) -> Status:
    """`pods` are oldest first, and may include those that a restart has replaced."""
    ended = [(pod, end) for pod in reversed(pods) if (end := pod_failure(pod))]
    if condition := end_condition(job):
        is_success = condition["type"] in _SUCCESS
        return Status("Succeeded", exit_code=0) if is_success else _failed(job, condition, ended)
    # Its launcher fails it only once its queue has admitted it again.
    if _is_suspended(job) and (failure := job["metadata"]["annotations"].get(FAILURE)):
        return Status("Failed", failure, 1)
    if waits := why_waiting(job, pods, warnings):
        return Status("Waiting", waits)
    live = [pod for pod in pods if pod["status"]["phase"] != "Failed"]
    if len(live) >= nodes_of(job) and all(pod["status"]["phase"] != "Pending" for pod in live):
        return Status("Running")
    if ended:
        cause = next((each for each in ended if each[1].get("reason") == "OOMKilled"), ended[0])
        return Status("Restarting", why_ended(*cause, warnings))
    # The operator deletes a failed pod at once, but not its events.
    if restarting := conditions(job, "True").get("Restarting"):
        event = _warning(job, warnings, "Failed") or ""
        return Status("Restarting", f"{restarting.get('message', '')} {event}".strip())
    is_unseen = not pods and not job.get("status") and job["kind"] != "Job"
    if is_unseen and age(job) > _OPERATOR_SECONDS:
        return Status("Waiting", operator_missing(job["kind"]))
    return Status("Waiting", "Its pods are starting.")


def end_condition(job: Object) -> Object | None:
    holding = conditions(job, "True")
    return next((holding[name] for name in _SUCCESS + _FAILED if name in holding), None)


def _failed(job: Object, condition: Object, ended: Sequence[tuple[Object, Object]]) -> Status:
    annotations = job["metadata"]["annotations"]
    if FAILURE in annotations:
        return Status("Failed", annotations[FAILURE], 1)
    for pod, end in ended:
        if end["exitCode"] not in (137, 143, 175):  # The other pods were stopped for it.
            return Status("Failed", why_ended(pod, end), end["exitCode"])
    # Each launcher has other words for it, and a TrainJob none.
    deadline = float(annotations.get("refine/deadline-seconds", "inf"))
    if age(job) - seconds_since(condition.get("lastTransitionTime")) > deadline - 1:
        fix = "Submit it again to resume, or raise the value deadlineSeconds."
        return Status("Failed", f"It has reached its deadline of {duration(deadline)}. {fix}", 1)
    return Status("Failed", condition.get("message", ""), 1)


def why_waiting(job: Object, pods: Sequence[Object], warnings: Sequence[Object]) -> str | None:
    """What keeps a pod of the job from being made, placed or started."""
    if _is_suspended(job):
        return _why_suspended(job, warnings)
    live = [pod for pod in pods if pod["status"]["phase"] != "Failed"]
    for pod in live:
        if found := obstacle(pod, warnings):
            return found
    if len(live) < nodes_of(job) and (refusal := _warning(job, warnings, "FailedCreate")):
        return f"Its pods cannot be made: {refusal}"
    return None


def _is_suspended(job: Object) -> bool:
    return bool(job["spec"].get("runPolicy", job["spec"]).get("suspend"))


def _why_suspended(job: Object, warnings: Sequence[Object]) -> str:
    if not (queue := job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")):
        return "It is suspended."
    # Kueue's events are about its Workload, whose name starts with the job's kind and name.
    workload = job["metadata"] | {"name": f"{job['kind'].lower()}-{job['metadata']['name']}"}
    said = _warning({"metadata": workload}, warnings, "Pending") or ""
    if "ephemeral-storage unavailable" in said:
        said += (
            "\nHave the ClusterQueue cover that resource, or set the value "
            "resources.requests.ephemeral-storage to 0."
        )
    return f"It waits for quota in the queue {queue}. {said}".rstrip()


def age(item: Object, of: str = "creationTimestamp") -> float:
    return seconds_since(item["metadata"].get(of))


def seconds_since(then: str | None) -> float:
    return max(0, (datetime.now(UTC) - datetime.fromisoformat(then)).total_seconds()) if then else 0


def runner_of(pod: Object) -> Object:
    """The job's own container. A service mesh may have put its proxy first."""
    name = pod["metadata"].get("annotations", {}).get("kubectl.kubernetes.io/default-container")
    containers: list[Object] = pod["spec"]["containers"]
    return next((each for each in containers if each["name"] == name), containers[0])


def node_of(pod: Object) -> int:
    """The pod's PET_NODE_RANK."""
    labels = pod["metadata"]["labels"]
    if labels.get("training.kubeflow.org/replica-type") != "worker":
        return int(labels.get("batch.kubernetes.io/job-completion-index", 0))
    # The chart takes it from the label. Beside a master, the operator sets it, to one more.
    variables = runner_of(pod).get("env", [])
    is_index = any(each["name"] == "PET_NODE_RANK" and "valueFrom" in each for each in variables)
    return int(labels["training.kubeflow.org/replica-index"]) + (not is_index)


def has_ended(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Succeeded", "Failed")


def gpus_of(pod: Object, resource: str) -> int:
    parts = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", [])]
    return sum(int(part.get("resources", {}).get("limits", {}).get(resource, 0)) for part in parts)


def conditions(item: Object, status: str) -> dict[str, Object]:
    found = item.get("status", {}).get("conditions") or []
    return {each["type"]: each for each in found if each["status"] == status}


def _containers(pod: Object) -> Iterator[Object]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod["status"].get(key, [])


def pod_failure(pod: Object) -> Object | None:
    if pod["status"]["phase"] != "Failed":
        return None
    if pod["status"].get("reason"):  # Evicted, or refused by its node.
        return {"exitCode": 137, "message": pod["status"].get("message", "")}
    return runners_end(pod)


def runners_end(pod: Object) -> Object | None:
    own = runner_of(pod)["name"]
    ends = (each["state"].get("terminated") for each in _containers(pod) if each["name"] == own)
    return next(ends, None)


def why_ended(pod: Object, end: Object, warnings: Sequence[Object] = ()) -> str:
    name = pod["metadata"]["name"]
    if end.get("reason") == "OOMKilled":
        return (
            f"The pod {name} ran out of memory. Raise its memory in the value `resources`, or "
            "lower per_device_train_batch_size."
        )
    if evicted := conditions(pod, "True").get("DisruptionTarget"):
        said = pod["status"].get("message") or evicted.get("message") or evicted.get("reason")
        return f"The pod {name} was evicted: {said}"
    # A probe that comes too early is refused, and does not time out.
    probe = _warning(pod, warnings, "Unhealthy") or ""
    if end["exitCode"] == 137 and re.search("deadline exceeded|Timeout", probe):
        return f"The pod {name} was killed, since its runner no longer answered. {probe}"
    # The message is the end of the pod's log.
    log = f"\n{end.get('message', '')}".rstrip()
    said = log.rpartition("\nError: ")[2] if "\nError: " in log else log.rpartition("\n")[2]
    return f"The pod {name} ended with code {end['exitCode']}. {said}".rstrip()


def obstacle(pod: Object, warnings: Sequence[Object]) -> str | None:
    name = pod["metadata"]["name"]
    if age(pod, "deletionTimestamp") > _OVERDUE_SECONDS:
        return (
            f"The pod {name} should have ended, but its node {pod['spec'].get('nodeName')} does "
            f"not answer. If that is down, run: kubectl delete pod {name} --force"
        )
    if unplaced := conditions(pod, "False").get("PodScheduled"):
        said = unplaced.get("message", "")
        limits = runner_of(pod).get("resources", {}).get("limits", {})
        gpu = next((key for key in limits if "gpu" in key or "/mig-" in key), None)
        if gpu and f"Insufficient {gpu}" in said:
            return f"No GPU is free: it needs {gpus_of(pod, gpu)} of {gpu} on one node. {said}"
        return f"No node has room for it: {said}"
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _NO_IMAGE:
            return (
                f"The image {container['image']} was not found, or may not be pulled. Build and "
                "push it with `make images push-images`, and check the values image.registry "
                f"and imagePullSecrets. {waiting.get('message', '')}"
            )
        if '-job-keys" not found' in waiting.get("message", ""):
            return "It waits for its keys. If that lasts, see the log of the platform's `issuer`."
        if waiting and waiting.get("reason") not in _STARTING:
            end = container.get("lastState", {}).get("terminated")
            said = why_ended(pod, end) if end else waiting.get("message", waiting.get("reason"))
            return f"Its container {container['name']} cannot start: {said}"
    if pod["status"]["phase"] != "Pending":
        return None
    # The scheduler's events outlast a pod's wait for a node, which its condition has told above.
    if said := _warning(pod, warnings, "Failed(?!Scheduling).*"):
        return f"The pod {name} cannot start: {said}"
    return None


def _warning(item: Object, warnings: Sequence[Object], reason: str) -> str | None:
    """The last event about the item, or about a pod or a Job that is named after it."""
    own = item["metadata"]
    for event in sorted(warnings, key=lambda each: each.get("lastTimestamp") or "", reverse=True):
        about = event["involvedObject"]
        is_ours = about.get("uid") == own["uid"] or about.get("name", "").startswith(
            f"{own['name']}-"
        )
        if is_ours and re.fullmatch(reason, event.get("reason", "")):
            return str(event.get("message", ""))
    return None
