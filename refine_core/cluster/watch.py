"""Reading a job's state and its pods' logs."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from refine_core.cluster.connection import Cluster, NotFoundError, Object
from refine_core.cluster.status import Status, diagnose, node_of, runner_of
from refine_core.cluster.workloads import Workloads, nodes_of
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.retries import retry

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_PATIENCE_SECONDS = 300


def status_of(workloads: Workloads, job: Object) -> tuple[Status, list[Object]]:
    pods = workloads.pods_of(job)
    return diagnose(job, pods, workloads.warnings()), pods


def last_line(cluster: Cluster, pods: list[Object]) -> str:
    with suppress(RefineError, IndexError):
        return [*_log(cluster, _started(pods, 0)[-1], tail_lines=1)][-1][1].rstrip()
    return ""


class Logs:
    """One node's log, from each pod that has been that node."""

    def __init__(self, workloads: Workloads, name: str, node: int) -> None:
        self._workloads, self._name, self._node = workloads, name, node
        self._shown: dict[str, str] = {}
        """The time of each pod's last line that was printed."""
        self._ended: set[str] = set()
        self._told: Status | None = None

    def show(self) -> None:
        status, pods = self._look()
        self._print_new(pods, follow=False)
        if not pods:
            logger.info(f"No pod of it has a log. {status.state}. {status.reason}")

    def follow(self) -> Status:
        """Go on through restarts and broken connections, until the job has ended."""
        self._look()

        def report(error: object) -> None:
            logger.warning(str(error).partition("\n")[0])

        while True:
            status = retry(self._follow_once, TransientError, _PATIENCE_SECONDS, on_first=report)
            if status:
                return status
            time.sleep(_PAUSE_SECONDS)

    def _follow_once(self) -> Status | None:
        """Return the status once the job has ended."""
        (status, pods), shown = self._look(), dict(self._shown)
        if status.state in ("Waiting", "Restarting") and status != self._told:
            self._told = status
            logger.info(f"{status.state}. {status.reason}")
        try:
            self._print_new(pods, follow=status.exit_code is None)
        except TransientError:
            if self._shown == shown:
                raise
            return None  # A stream that gave lines before it broke is no outage.
        return None if status.exit_code is None else status

    def _look(self) -> tuple[Status, list[Object]]:
        job = self._workloads.find(self._name)
        if self._node >= (nodes := nodes_of(job)):
            raise InputError(f"{self._name} has {nodes} nodes, so --node is at most {nodes - 1}.")
        status, pods = status_of(self._workloads, job)
        return status, _started(pods, self._node)

    def _print_new(self, pods: list[Object], follow: bool) -> None:
        for pod in pods:
            if (uid := pod["metadata"]["uid"]) in self._ended:
                continue
            before = self._shown.get(uid, "")
            for stamp, line in _log(self._workloads.cluster, pod, follow=follow):
                if stamp > before:
                    print(line, end="", flush=True)
                    self._shown[uid] = stamp
            if pod["status"]["phase"] != "Running":
                self._ended.add(uid)


def _started(pods: list[Object], node: int) -> list[Object]:
    def has_log(pod: Object) -> bool:
        return any(each.get("containerID") for each in pod["status"].get("containerStatuses", []))

    return [pod for pod in pods if node_of(pod) == node and has_log(pod)]


def _log(cluster: Cluster, pod: Object, **options: object) -> Iterator[tuple[str, str]]:
    """Yield each line with its time. A pod that has just been deleted has none."""
    with suppress(NotFoundError), cluster.explained():
        reply = cluster.core.read_namespaced_pod_log(
            pod["metadata"]["name"],
            cluster.namespace,
            container=runner_of(pod)["name"],
            timestamps=True,
            _preload_content=False,
            _request_timeout=(10, None),
            **options,
        )
        with closing(reply):
            for line in reply:
                stamp, _, text = line.decode(errors="replace").partition(" ")
                if stamp[:1].isdigit():  # Else it is the node's word that the log is gone.
                    yield stamp, text
