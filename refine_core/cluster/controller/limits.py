"""When a job has held its nodes in vain for long enough, from its objects alone."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from refine_core.cluster.connection import Object
from refine_core.cluster.status import (
    conditions,
    node_of,
    obstacle,
    pod_failure,
    runners_end,
    seconds_since,
    why_ended,
)
from refine_core.telemetry.progress import duration

STARTS = "refine/starts"
_KILLED = 137
_LONGEST_CAUSE = 2000
_UNREACHED = (
    "The controller never reached the job's port 9400, where it learns of stored work. If the job "
    "did store some, allow that connection in your network policies or service mesh."
)


class Starts(BaseModel):
    """A job's starts since it last stored anything. They are kept in an annotation of the job."""

    since: str = ""
    """When the newest pod of the last start that stored something was made."""
    vain: dict[int, set[str]] = {}
    """By node, the beginnings of the uids of its pods that have ended since."""
    cause: str = ""
    killed_node: int | None = None
    """The node whose pod `cause` is about, if it was killed. The others only lose touch with it."""
    obstacle: str = ""
    """What last kept one pod away while another ran, unless all have run since."""
    is_reachable: bool | None = None
    """Whether a runner has ever answered. It is None until one should have."""

    @classmethod
    def of(cls, job: Object) -> Self:
        return cls.model_validate_json(job["metadata"]["annotations"].get(STARTS, "{}"))

    @property
    def count(self) -> int:
        return max(map(len, self.vain.values()), default=0)

    def is_new(self, pod: Object) -> bool:
        metadata = pod["metadata"]
        is_counted = metadata["uid"][:8] in self.vain.get(node_of(pod), ())
        return metadata["creationTimestamp"] > self.since and not is_counted

    def add(self, pod: Object, warnings: Sequence[Object]) -> None:
        """Count a pod that has ended or is gone, unless it had no node, or ends the job anyway."""
        end = pod_failure(pod) or {"exitCode": _KILLED, "message": "It was deleted."}
        is_final = pod["status"]["phase"] == "Succeeded" or end["exitCode"] < 128
        if is_final or not pod["spec"].get("nodeName") or not self.is_new(pod):
            return
        self.vain.setdefault(node := node_of(pod), set()).add(pod["metadata"]["uid"][:8])
        was_killed = end["exitCode"] == _KILLED or "DisruptionTarget" in conditions(pod, "True")
        if was_killed or self.killed_node in (None, node):
            self.cause = why_ended(pod, end, warnings)[:_LONGEST_CAUSE]
            self.killed_node = node if was_killed else None


def verdict(
    job: Object, starts: Starts, pods: Sequence[Object], warnings: Sequence[Object]
) -> str | None:
    """Why the job must fail now, if it must."""
    annotations = job["metadata"]["annotations"]
    if starts.count > int(annotations["refine/max-restarts"]):
        lines = [
            f"It was started {starts.count} times in a row and stored nothing new, so it was given "
            f"up (the value maxRestarts). The last time: {starts.cause}",
            starts.obstacle and f"Another pod was held up. {starts.obstacle}",
            _UNREACHED if starts.is_reachable is False else "",
        ]
        return "\n".join(filter(None, lines))
    limit = int(annotations["refine/start-seconds"])
    for pod in pods:
        placed = conditions(pod, "True").get("PodScheduled", {}).get("lastTransitionTime")
        if pod["status"]["phase"] == "Pending" and seconds_since(placed) > limit:
            return (
                f"The pod {pod['metadata']['name']} had a node for {duration(limit)} and did not "
                "start, so the job was given up (the value startSeconds). "
            ) + (obstacle(pod, warnings) or "Its image or its volumes were not ready.")
        end = runners_end(pod) if pod["status"]["phase"] == "Running" else None
        if end and seconds_since(end.get("finishedAt")) > limit:
            return (
                f"A sidecar kept a pod on its node for {duration(limit)} after the run had ended, "
                "so the job was given up (the value startSeconds). Turn the sidecar off in the "
                f"value podAnnotations. {why_ended(pod, end)}"
            )
    return None
