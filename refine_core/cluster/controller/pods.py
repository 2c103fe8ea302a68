"""The pods of a platform's jobs, with those that came and went between two looks."""

import json
import threading
from contextlib import closing, suppress

from refine_core.cluster.connection import Cluster, Object
from refine_core.cluster.status import has_ended
from refine_core.errors import RefineError

_WATCH_SECONDS = 600
_PAUSE_SECONDS = 1


class Pods:
    """Kubeflow's operator deletes a failed pod at once, so only a watch learns how it ended."""

    def __init__(self, cluster: Cluster, platform: str) -> None:
        self._cluster = cluster
        self._selector = f"app.kubernetes.io/name=refine-job,refine/platform={platform}"
        self._lock = threading.Lock()
        self._watched: dict[str, Object] = {}
        """By uid, the last state of each pod that was seen before it ended."""

    def start_watching(self) -> threading.Event:
        """A watch that breaks is opened again, until the event is set."""
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(ended,), daemon=True).start()
        return ended

    def look(self) -> tuple[list[Object], list[Object]]:
        """Return the pods that exist, oldest first, and the watched ones that have ended or gone.

        A pod that ended while no controller ran is not among those: it may have stored much.
        """
        with self._lock:
            earlier = [*self._watched]
        list_pods = self._cluster.core.list_namespaced_pod
        found = self._cluster.call(list_pods, label_selector=self._selector)["items"]
        for pod in found:
            self._note(pod)
        present = {pod["metadata"]["uid"]: pod for pod in found}
        with self._lock:
            over = [self._watched.pop(uid) for uid in earlier if uid not in present]
            over += [pod for uid, pod in present.items() if uid in self._watched and has_ended(pod)]
        return sorted(found, key=_made), sorted(over, key=_made)

    def _note(self, pod: Object) -> None:
        with self._lock:
            known = self._watched.get(uid := pod["metadata"]["uid"])
            if not has_ended(known or pod):
                self._watched[uid] = pod

    def _watch(self, ended: threading.Event) -> None:
        while not ended.is_set():
            # `look` reports a cluster that stays away.
            with suppress(RefineError, ValueError), self._cluster.explained():
                reply = self._cluster.core.list_namespaced_pod(
                    self._cluster.namespace,
                    label_selector=self._selector,
                    watch=True,
                    # Without one, it fails on an etcd that cannot report its progress.
                    resource_version="0",
                    timeout_seconds=_WATCH_SECONDS,
                    _preload_content=False,
                    _request_timeout=(10, _WATCH_SECONDS + 60),
                )
                with closing(reply):
                    for event in map(json.loads, reply):
                        if event["type"] != "ERROR":
                            self._note(event["object"])
            ended.wait(_PAUSE_SECONDS)


def _made(pod: Object) -> str:
    return str(pod["metadata"]["creationTimestamp"])
