"""One round of the controller: count each job's starts, and fail those that are past a limit."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache

import urllib3

from refine_core.cluster.connection import Cluster, ForbiddenError, NotFoundError, Object
from refine_core.cluster.controller.limits import STARTS, Starts, verdict
from refine_core.cluster.controller.metrics import Collector, measure
from refine_core.cluster.controller.pods import Pods
from refine_core.cluster.status import (
    FAILURE,
    end_condition,
    node_of,
    runner_of,
    seconds_since,
    why_waiting,
)
from refine_core.cluster.workloads import Workloads, belongs_to, name_of, nodes_of

logger = logging.getLogger(__name__)

_ANSWER_SECONDS, _LISTEN_SECONDS = 5, 60
# A policy is made before its job.
_POLICY_LEAD = timedelta(minutes=10)


class Reconciler:
    def __init__(self, cluster: Cluster, platform: str) -> None:
        self._workloads, self._platform = Workloads(cluster), platform
        self.pods, self.collector = Pods(cluster, platform), Collector()

    def reconcile_all(self) -> None:
        jobs, runs = self._workloads.find_all(), {}
        present, over = self.pods.look()
        warnings = cache(self._workloads.warnings)
        for job in jobs:
            if job["metadata"]["labels"].get("refine/platform") != self._platform:
                continue
            own, ended = ([p for p in pods if belongs_to(p, job)] for pods in (present, over))
            try:
                runs[name_of(job)] = measure(job, own)
                with suppress(NotFoundError):  # It was cancelled just now.
                    if not end_condition(job):
                        self._reconcile(job, own, ended, warnings)
                    elif FAILURE in job["metadata"]["annotations"]:
                        self._workloads.restore_deadline(job)
            except Exception as error:  # One job that was edited by hand must not free the rest.
                logger.warning(f"Cannot look after {job['metadata']['name']}: {error!r}")
        self.collector.runs = runs
        with suppress(ForbiddenError):  # It has no such right where policies are off.
            self._sweep_policies([*jobs, *present])

    def _sweep_policies(self, users: Sequence[Object]) -> None:
        """Helm and Kubernetes leave a job's policy, so that its pods have it while they save."""
        used = {each["metadata"]["labels"].get("refine/workload") for each in users}
        for about in (each["metadata"] for each in self._workloads.policies(self._platform)):
            age = datetime.now(UTC) - datetime.fromisoformat(about["creationTimestamp"])
            if about["name"] not in used and age > _POLICY_LEAD:
                self._workloads.delete_policy(about["name"])

    def _reconcile(
        self,
        job: Object,
        pods: Sequence[Object],
        ended: Sequence[Object],
        warnings: Callable[[], Sequence[Object]],
    ) -> None:
        if FAILURE not in job["metadata"]["annotations"]:
            starts = Starts.of(job)
            for pod in filter(starts.is_new, ended):
                starts.add(pod, warnings())
            for pod in filter(_can_answer, filter(starts.is_new, pods)):
                if has_stored := _has_stored(pod):
                    starts = Starts(since=pods[-1]["metadata"]["creationTimestamp"])
                if has_stored is not None:
                    starts.is_reachable = True
                elif seconds_since(pod["status"].get("startTime")) > _LISTEN_SECONDS:
                    starts.is_reachable = bool(starts.is_reachable)
            if running := sum(pod["status"]["phase"] == "Running" for pod in pods):
                is_whole = running >= nodes_of(job)
                found = "" if is_whole else why_waiting(job, pods, warnings()) or starts.obstacle
                starts.obstacle = found
            notes = {STARTS: starts.model_dump_json()} if starts != Starts.of(job) else {}
            if verdict(job, starts, pods, []):
                notes[FAILURE] = str(verdict(job, starts, pods, warnings()))
                logger.info(f"{name_of(job)}: {notes[FAILURE]}")
            if notes:
                self._workloads.annotate(job, notes)
            if FAILURE not in notes:
                return
        # Again in each round, since a GitOps tool may put the deadline back.
        self._workloads.expire(job)


def _can_answer(pod: Object) -> bool:
    return not node_of(pod) and pod["status"]["phase"] == "Running" and "podIP" in pod["status"]


def _has_stored(pod: Object) -> bool | None:
    """Whether its runner says that it has stored something new, or None if it does not answer."""
    address, ports = pod["status"]["podIP"], runner_of(pod)["ports"]
    port = next(each["containerPort"] for each in ports if each.get("name") == "metrics")
    host = f"[{address}]" if ":" in address else address
    with suppress(urllib3.exceptions.HTTPError, ValueError, AttributeError):
        url = f"http://{host}:{port}/healthz"
        reply = urllib3.request("GET", url, timeout=_ANSWER_SECONDS, retries=False)
        return reply.json().get("has_stored") is True
    return None
