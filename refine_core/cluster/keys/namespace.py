"""What the issuer reads and writes in its namespace. It may read only the Secrets it was named."""

import base64
import time
from contextlib import closing, suppress
from typing import Any

from refine_core.cluster.connection import Cluster, NotFoundError, Object
from refine_core.errors import RefineError

Values = dict[str, str]

# A job's ConfigMap may hold a megabyte.
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAUSE_AFTER_FAULT = 2


class Namespace:
    def __init__(self, cluster: Cluster, platform: str) -> None:
        self._cluster, self._platform = cluster, platform
        self._labels = f"app.kubernetes.io/name=refine-job,refine/platform={platform}"
        self._version: str | None = None

    def read(self, name: str) -> Values | None:
        with suppress(NotFoundError):
            found = self._cluster.call(self._cluster.core.read_namespaced_secret, name=name)
            data = found.get("data", {}).items()
            return {key: base64.b64decode(text).decode(errors="replace") for key, text in data}
        return None

    def create(self, name: str, values: Values, owner: Object | None = None) -> None:
        body = self._secret(name, values, owner)
        self._cluster.call(self._cluster.core.create_namespaced_secret, body=body)

    def put(self, name: str, values: Values, owner: Object) -> None:
        """Kubernetes deletes the Secret with `owner`, which is a ConfigMap's metadata."""
        body = self._secret(name, values, owner)
        try:
            self._cluster.call(self._cluster.core.replace_namespaced_secret, name=name, body=body)
        except NotFoundError:
            self.create(name, values, owner)

    def jobs(self) -> list[Object]:
        """The metadata of each job's ConfigMap, oldest first."""
        found = self._list("configmaps")
        self._version = found["metadata"]["resourceVersion"]
        jobs = [item["metadata"] for item in found["items"] or ()]
        return sorted(jobs, key=lambda job: job["creationTimestamp"])

    def wait(self, seconds: int) -> None:
        """Return early if the jobs have changed: a pod that misses its Secret waits ten seconds."""
        version, self._version = self._version, None
        with suppress(RefineError), self._cluster.explained():
            if version:
                events = self._cluster.core.list_namespaced_config_map(
                    self._cluster.namespace,
                    label_selector=self._labels,
                    watch=True,
                    resource_version=version,
                    timeout_seconds=seconds,
                    _preload_content=False,
                    _request_timeout=seconds + 10,
                )
                with closing(events):
                    next(events.stream(), None)
                return
        time.sleep(_PAUSE_AFTER_FAULT)

    def workloads(self, pods: str) -> set[str]:
        """The jobs that have a pod which this field selector finds."""
        found = self._list("pods", pods)["items"] or ()
        return {pod["metadata"]["labels"].get("refine/workload", "") for pod in found}

    def _list(self, kind: str, fields: str = "") -> Object:
        def request(namespace: str, **options: Any) -> Any:
            return self._cluster.core.api_client.call_api(
                f"/api/v1/namespaces/{namespace}/{kind}",
                "GET",
                query_params=[("labelSelector", self._labels), ("fieldSelector", fields)],
                header_params={"Accept": _METADATA_ONLY},
                auth_settings=["BearerToken"],
                _return_http_data_only=True,
                **options,
            )

        return self._cluster.call(request)

    def _secret(self, name: str, values: Values, owner: Object | None) -> Object:
        # With the label `instance`, Argo CD would take it for a part of the chart and prune it.
        labels = {
            "app.kubernetes.io/managed-by": "refine-issuer",
            "refine/platform": self._platform,
        }
        metadata: Object = {"name": name, "labels": labels}
        if owner:
            reference = {"name": owner["name"], "uid": owner["uid"]}
            metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "ConfigMap"} | reference]
        return {"metadata": metadata, "stringData": values}
