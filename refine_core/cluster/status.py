"""What a job is doing, or why it waits or has failed, from its objects alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from refine_core.cluster.connection import Object
from refine_core.cluster.workloads import nodes_of, operator_missing

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STARTING = ("ContainerCreating", "PodInitializing")
_OPERATOR_SECONDS = 20
_OVERDUE_SECONDS = 30


@dataclass(frozen=True)
class Status:
    state: Literal["Waiting", "Running", "Restarting", "Succeeded", "Failed"]
    reason: str = ""
    exit_code: int | None = None
    """The job's, once it has ended."""


def diagnose(job: Object, pods: Sequence[Object], warnings: Sequence[Object]) -> Status:
    """`pods` are oldest first, and may include those that a restart has replaced."""
    holding = _conditions(job, "True")
    if holding.keys() & {"Succeeded", "Complete", "SuccessCriteriaMet"}:
        return Status("Succeeded", exit_code=0)
    ended = [(pod, end) for pod in reversed(pods) if (end := _failure(pod))]
    if failed := holding.get("Failed") or holding.get("FailureTarget"):
        # The other pods were stopped for it.
        for pod, end in ended:
            if end["exitCode"] not in (137, 143, 175):
                return Status("Failed", _why_ended(pod, end), end["exitCode"])
        return Status("Failed", failed.get("message", ""), 1)
    if job["spec"].get("suspend") or job["spec"].get("runPolicy", {}).get("suspend"):
        queue = job["metadata"]["labels"].get("kueue.x-k8s.io/queue-name")
        reason = f"It waits for quota in the queue {queue}." if queue else "It is suspended."
        return Status("Waiting", reason)
    live = [pod for pod in pods if pod["status"]["phase"] != "Failed"]
    for pod in live:
        if obstacle := _obstacle(pod, warnings):
            return Status("Waiting", obstacle)
    nodes = nodes_of(job)
    if len(live) >= nodes and all(pod["status"]["phase"] != "Pending" for pod in live):
        return Status("Running")
    if len(live) < nodes and (refusal := _warning(job, warnings, "FailedCreate")):
        return Status("Waiting", f"Its pods cannot be made: {refusal}")
    if ended:
        cause = next((each for each in ended if each[1].get("reason") == "OOMKilled"), ended[0])
        return Status("Restarting", _why_ended(*cause))
    if "Restarting" in holding:  # The operator deletes a failed pod at once, but not its events.
        event = _warning(job, warnings, "Failed") or ""
        return Status("Restarting", f"{holding['Restarting'].get('message', '')} {event}".strip())
    is_unseen = not pods and not job.get("status") and job["kind"] != "Job"
    if is_unseen and age(job) > _OPERATOR_SECONDS:
        return Status("Waiting", operator_missing(job["kind"]))
    return Status("Waiting", "Its pods are starting.")


def age(item: Object, of: str = "creationTimestamp") -> float:
    then = item["metadata"].get(of)
    return max(0, (datetime.now(UTC) - datetime.fromisoformat(then)).total_seconds()) if then else 0


def node_of(pod: Object) -> int:
    """The pod's PET_NODE_RANK."""
    labels = pod["metadata"]["labels"]
    if labels.get("training.kubeflow.org/replica-type") == "worker":
        return int(labels["training.kubeflow.org/replica-index"]) + 1
    return int(labels.get("batch.kubernetes.io/job-completion-index", 0))


def _conditions(item: Object, status: str) -> dict[str, Object]:
    conditions = item.get("status", {}).get("conditions") or []
    return {each["type"]: each for each in conditions if each["status"] == status}


def _containers(pod: Object) -> Iterator[Object]:
    for key in ("initContainerStatuses", "containerStatuses"):
        yield from pod["status"].get(key, [])


def _failure(pod: Object) -> Object | None:
    if pod["status"]["phase"] != "Failed":
        return None
    if pod["status"].get("reason"):  # Evicted, or refused by its node.
        return {"exitCode": 137, "message": pod["status"].get("message", "")}
    own = pod["spec"]["containers"][0]["name"]
    ends = (each["state"].get("terminated") for each in _containers(pod) if each["name"] == own)
    return next(ends, None)


def _why_ended(pod: Object, end: Object) -> str:
    name = pod["metadata"]["name"]
    if end.get("reason") == "OOMKilled":
        return (
            f"The pod {name} ran out of memory. Raise its memory in the value `resources`, or "
            "lower per_device_train_batch_size."
        )
    # The message is the end of the pod's log.
    log = f"\n{end.get('message', '')}".rstrip()
    said = log.rpartition("\nError: ")[2] if "\nError: " in log else log.rpartition("\n")[2]
    return f"The pod {name} ended with code {end['exitCode']}. {said}".rstrip()


def _obstacle(pod: Object, warnings: Sequence[Object]) -> str | None:
    name = pod["metadata"]["name"]
    if age(pod, "deletionTimestamp") > _OVERDUE_SECONDS:
        return (
            f"The pod {name} should have ended, but its node {pod['spec'].get('nodeName')} does "
            f"not answer. If that is down, run: kubectl delete pod {name} --force"
        )
    if unplaced := _conditions(pod, "False").get("PodScheduled"):
        said = unplaced.get("message", "")
        parts = [*pod["spec"]["containers"], *pod["spec"].get("initContainers", [])]
        limits = [part.get("resources", {}).get("limits", {}) for part in parts]
        gpu = next((key for key in limits[0] if "gpu" in key or "/mig-" in key), None)
        if gpu and f"Insufficient {gpu}" in said:
            wanted = sum(int(each.get(gpu, 0)) for each in limits)
            return f"No GPU is free: it needs {wanted} of {gpu} on one node. {said}"
        return f"No node has room for it: {said}"
    for container in _containers(pod):
        waiting = container["state"].get("waiting", {})
        if waiting.get("reason") in _NO_IMAGE:
            return (
                f"The image {container['image']} was not found, or may not be pulled. Build and "
                "push it with `make images push-images`, and check the values image.registry "
                f"and imagePullSecrets. {waiting.get('message', '')}"
            )
        if waiting and waiting.get("reason") not in _STARTING:
            end = container.get("lastState", {}).get("terminated")
            said = _why_ended(pod, end) if end else waiting.get("message", waiting.get("reason"))
            return f"Its container {container['name']} cannot start: {said}"
    if pod["status"]["phase"] == "Pending" and (said := _warning(pod, warnings, "Failed.*")):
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
