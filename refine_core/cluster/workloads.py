"""A job's objects in the cluster: making, finding and deleting them."""

import json
import logging
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from refine_core.cluster.connection import Cluster, ForbiddenError, NotFoundError, Object
from refine_core.errors import InputError, RefineError, suggest
from refine_core.retries import poll

logger = logging.getLogger(__name__)

_NAME = "app.kubernetes.io/instance"
_OURS = "app.kubernetes.io/name=refine-job"
_WORKLOAD = "refine/workload"
_POLICY = "NetworkPolicy"
_DEADLINE = "activeDeadlineSeconds"
_TRAINER = {"group": "trainer.kubeflow.org", "version": "v1alpha1"}
_JOBS = {
    "PyTorchJob": {"group": "kubeflow.org", "version": "v1", "plural": "pytorchjobs"},
    "TrainJob": _TRAINER | {"plural": "trainjobs"},
    "Job": {"group": "batch", "version": "v1", "plural": "jobs"},
}
_KINDS = _JOBS | {
    "TrainingRuntime": _TRAINER | {"plural": "trainingruntimes"},
    _POLICY: {"group": "networking.k8s.io", "version": "v1", "plural": "networkpolicies"},
}
_CORE = {"ConfigMap": "config_map", "Service": "service"}
_PARTS = {"PyTorchJob": (), "TrainJob": ("TrainingRuntime",), "Job": ("Service",)}
_OPERATORS = {"PyTorchJob": "Kubeflow's training operator", "TrainJob": "Kubeflow Trainer"}


def operator_missing(kind: str) -> str:
    return (
        f"{_OPERATORS[kind]} is not installed, or not running. Install it, or submit with "
        "--launcher job, which needs none."
    )


def workload_in(objects: list[Object]) -> Object:
    return next(each for each in objects if each["kind"] in _JOBS)


def name_of(job: Object) -> str:
    """As the user gave it, without the hash in its objects' names."""
    return str(job["metadata"]["labels"][_NAME])


def belongs_to(pod: Object, job: Object) -> bool:
    """A job that is submitted again has the same name, while its old pods may still be ending."""
    own, jobs = pod["metadata"], job["metadata"]
    is_later = own["creationTimestamp"] >= jobs["creationTimestamp"]
    return bool(is_later and own["labels"].get(_WORKLOAD) == jobs["labels"][_WORKLOAD])


def output_of(job: Object) -> str:
    return str(job["metadata"]["annotations"]["refine/output"])


def nodes_of(job: Object) -> int:
    return int(job["metadata"]["annotations"]["refine/nodes"])


def ranks_of(job: Object) -> int:
    return nodes_of(job) * int(job["metadata"]["annotations"]["refine/ranks-per-node"])


class Workloads:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def find_all(self, name: str | None = None) -> list[Object]:
        """Oldest first. A user need not have the right to see every launcher's kind."""
        jobs, refusals = list[Object](), []
        for kind in _JOBS:
            try:
                found = self._call("list", kind, label_selector=_OURS)["items"]
                jobs += [job | {"kind": kind} for job in found]
            except (NotFoundError, ForbiddenError) as error:
                refusals.append(error)
        if len(refusals) == len(_JOBS):
            raise refusals[-1]
        named = [job for job in jobs if name in (None, job["metadata"]["labels"].get(_NAME))]
        ours = [job for job in named if "refine/output" in job["metadata"].get("annotations", {})]
        return sorted(ours, key=lambda job: job["metadata"]["creationTimestamp"])

    def find(self, name: str) -> Object:
        if found := self.find_all(name):
            return found[-1]
        known = [*map(name_of, self.find_all())]
        raise NotFoundError(
            f"The namespace {self.cluster.namespace} has no job {name!r}. "
            + (suggest(name, known) if known else "Check --namespace, or submit one.")
        )

    def pods_of(self, job: Object) -> list[Object]:
        """Oldest first."""
        list_pods = self.cluster.core.list_namespaced_pod
        pods = self.cluster.call(list_pods, label_selector=_selector(job))["items"]
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def warnings(self) -> list[Object]:
        with suppress(ForbiddenError):
            list_events = self.cluster.core.list_namespaced_event
            return list(self.cluster.call(list_events, field_selector="type=Warning")["items"])
        return []

    def check(self, objects: list[Object]) -> None:
        """Let the API server judge the manifests, without making anything."""
        kind = workload_in(objects)["kind"]
        try:
            self._call("list", kind, limit=1)
        except NotFoundError:
            raise InputError(operator_missing(kind)) from None
        # Trainer would refuse a TrainJob for want of its runtime.
        for each in (each for each in objects if each["kind"] != "TrainJob"):
            body = each | {"metadata": each["metadata"] | {"name": f"{each['metadata']['name']}-0"}}
            strictly = {"dry_run": "All", "field_validation": "Strict"}
            try:
                self._call("create", each["kind"], body=body, **strictly)
            except ForbiddenError as error:
                if each["kind"] != _POLICY:
                    raise
                raise ForbiddenError(
                    f"{error}\nAsk for that right, or where policies are not allowed, set the "
                    "value networkPolicy.enabled to false."
                ) from None

    def create(self, objects: list[Object]) -> None:
        """The other objects come first, and then pass to the job, so that they end with it."""
        job = workload_in(objects)
        parts = [each for each in objects if each is not job]
        self._delete_parts(job)  # A submit that was killed may have left some.
        self.delete_policy(name := job["metadata"]["name"])
        try:
            for part in parts:
                self._call("create", part["kind"], body=part)
            if job["kind"] == "PyTorchJob":
                sdk, text = self.cluster.sdk, SimpleNamespace(data=json.dumps(job))
                with self.cluster.explained():
                    sdk.create_job(sdk.api_client.deserialize(text, "KubeflowOrgV1PyTorchJob"))
            else:
                self._call("create", job["kind"], body=job)
        except InputError:
            self._delete_parts(job)
            self.delete_policy(name)
            raise
        uid = self._call("get", job["kind"], name=name)["metadata"]["uid"]
        owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": name, "uid": uid}
        # The policy must outlast the pods, whose ranks save together after the job is deleted.
        for part in (part for part in parts if part["kind"] != _POLICY):
            body = {"metadata": {"ownerReferences": [owner]}}
            self._call("patch", part["kind"], name=name, body=body)

    def delete(self, job: Object) -> None:
        """Its pods get SIGTERM, and so save. This returns once they are gone."""
        name, options = job["metadata"]["name"], {"propagationPolicy": "Background"}
        pods = self.pods_of(job)
        with suppress(NotFoundError), self.cluster.explained():
            if job["kind"] == "PyTorchJob":
                self.cluster.sdk.delete_job(name, delete_options=options)
            else:
                self._call("delete", job["kind"], name=name, body=options)
        self._delete_parts(job)
        if any(pod["status"]["phase"] == "Running" for pod in pods):
            logger.info("Waiting for its pods to save and end.")
        grace = max((pod["spec"]["terminationGracePeriodSeconds"] for pod in pods), default=0)
        if not poll(lambda: not self.pods_of(job), grace + 60) and (pods := self.pods_of(job)):
            raise RefineError(
                f"The job is deleted, but its pod {pods[0]['metadata']['name']} is still there. "
                "Check its node."
            )
        self.delete_policy(name)

    def policies(self, platform: str) -> list[Object]:
        selector = f"{_OURS},refine/platform={platform}"
        return list(self._call("list", _POLICY, label_selector=selector)["items"])

    def delete_policy(self, name: str) -> None:
        with suppress(NotFoundError, ForbiddenError):  # Who may not delete one has made none.
            self._call("delete", _POLICY, name=name)

    def annotate(self, job: Object, annotations: dict[str, str]) -> None:
        body = {"metadata": {"uid": job["metadata"]["uid"], "annotations": annotations}}
        self._call("patch", job["kind"], name=job["metadata"]["name"], body=body)

    def expire(self, job: Object) -> None:
        """Have its launcher fail it and stop its pods, by a deadline that has passed."""
        self._set_deadline(job, 1)

    def restore_deadline(self, job: Object) -> None:
        """Once it has failed. Helm's server-side apply refuses a field that another has changed."""
        if job["spec"].get("runPolicy", job["spec"]).get(_DEADLINE) == 1:
            own = int(job["metadata"]["annotations"]["refine/deadline-seconds"])
            self._set_deadline(job, own)

    def _set_deadline(self, job: Object, seconds: int) -> None:
        name, deadline = job["metadata"]["name"], {_DEADLINE: seconds}
        if job["kind"] == "PyTorchJob":
            self._call("patch", "PyTorchJob", name=name, body={"spec": {"runPolicy": deadline}})
        else:  # A TrainJob's own deadline cannot be changed, but it fails with its Job.
            name += "-node-0" if job["kind"] == "TrainJob" else ""
            self._call("patch", "Job", name=name, body={"spec": deadline})

    def _delete_parts(self, job: Object) -> None:
        for kind in ("ConfigMap", *_PARTS[job["kind"]]):
            with suppress(NotFoundError):
                self._call("delete", kind, name=job["metadata"]["name"])

    def _call(self, verb: str, kind: str, **arguments: Any) -> Object:
        cluster = self.cluster
        if kind in _CORE:
            method = getattr(cluster.core, f"{verb}_namespaced_{_CORE[kind]}")
        else:
            of_any_kind = getattr(cluster.custom, f"{verb}_namespaced_custom_object")
            method = partial(of_any_kind, **_KINDS[kind])
        return cluster.call(method, **arguments)


def _selector(job: Object) -> str:
    return f"{_WORKLOAD}={job['metadata']['labels'][_WORKLOAD]}"
