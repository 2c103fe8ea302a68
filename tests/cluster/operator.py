"""Stands in for the training operator 1.9.4, and for Trainer 2 with JobSet, by their sources.

It is no test of the operators, but of our objects and our controller under the operators' rules.
"""

import json
import threading
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime

from refine_core.cluster.status import age
from tests.kube import as_pod, get, kubectl, pod_templates

WAIT_FOR_MASTER = {"name": "init-pytorch", "image": "alpine:3.10"}
INDEX = {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}


class Operator:
    def __enter__(self):
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()

    def _work(self):
        while not self._ended.wait(1.5):
            with suppress(AssertionError):  # A job may have just been deleted.
                items = get("pytorchjobs,trainjobs,trainingruntimes,jobs,pods")["items"]
                found = {(each["kind"], each["metadata"]["name"]): each for each in items}
                for job in (each for each in items if each["kind"] in _RECONCILE):
                    before = job.get("status", {}).get("conditions", [{}])[-1].get("type")
                    if before not in ("Succeeded", "Complete", "Failed"):
                        state = _RECONCILE[job["kind"]](job, found)
                        if state not in (None, before):
                            _set_state(job, state)


def _set_state(job, state):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    condition = {"type": state, "status": "True", "reason": state, "message": ""}
    patch = json.dumps({"status": {"conditions": [condition | {"lastTransitionTime": now}]}})
    name = job["metadata"]["name"]
    kubectl("patch", job["kind"], name, "--subresource=status", "--type=merge", "-p", patch)


def _pytorch_job(job, found):
    name, spec = job["metadata"]["name"], job["spec"]
    roles = spec["pytorchReplicaSpecs"]
    places = [
        (role, i)
        for role in ("Master", "Worker")
        for i in range(roles.get(role, {}).get("replicas", 0))
    ]
    names = [f"{name}-{role.lower()}-{index}" for role, index in places]
    if age(job) >= spec["runPolicy"]["activeDeadlineSeconds"]:
        _delete(*names)
        return "Failed"
    state = "Running"
    for rank, (own, (role, index)) in enumerate(zip(names, places, strict=True)):
        if not (pod := found.get(("Pod", own))):
            kubectl("apply", "-f", "-", objects=_replica(job, own, role, index, rank, len(places)))
        elif (status := pod["status"])["phase"] == "Failed":
            ends = [each["state"].get("terminated") for each in status.get("containerStatuses", [])]
            if any(end and end["exitCode"] < 128 for end in ends):
                return "Failed"
            state = "Restarting"
            _delete(own)
        elif status["phase"] == "Succeeded" and (role == "Master" or "elasticPolicy" in spec):
            return "Succeeded"
    return state


def _delete(*pods):
    kubectl("delete", "pod", *pods, "--wait=false", "--ignore-not-found")


def _replica(job, name, role, index, rank, count):
    about, roles = job["metadata"], job["spec"]["pytorchReplicaSpecs"]
    pod = as_pod(deepcopy(roles[role]["template"]), name)
    labels = {"job-name": about["name"], "replica-type": role.lower(), "replica-index": str(index)}
    labels = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
    pod["metadata"]["labels"] |= labels
    pod["spec"]["restartPolicy"] = "Never"
    [container] = (each for each in pod["spec"]["containers"] if each["name"] == "pytorch")
    [port] = (p["containerPort"] for p in container["ports"] if p["name"] == "pytorchjob-port")
    values = {"PET_NPROC_PER_NODE": job["spec"]["nprocPerNode"], "PET_NNODES": count}
    if "Master" in roles:
        master = {"MASTER_ADDR": f"{about['name']}-master-0", "MASTER_PORT": port}
        values |= master | {f"PET_{key}": value for key, value in master.items()}
        values |= {"WORLD_SIZE": count, "RANK": rank, "PET_NODE_RANK": rank}
        if role == "Worker":
            pod["spec"].setdefault("initContainers", []).append(WAIT_FOR_MASTER)
    if elastic := job["spec"].get("elasticPolicy"):
        values["PET_NNODES"] = "{minReplicas}:{maxReplicas}".format(**elastic)
        values["PET_RDZV_ENDPOINT"] = f"{about['name']}-worker-0:{port}"
    container["env"] += _variables(values)
    spec = {"clusterIP": "None", "selector": labels, "ports": [{"port": port}]}
    return _owned_by(job, _service(name, spec), pod)


def _train_job(job, found):
    name = job["metadata"]["name"]
    if made := found.get(("Job", f"{name}-node-0")):
        holding = {c["type"] for c in made["status"].get("conditions", []) if c["status"] == "True"}
        return next(iter(holding & {"Complete", "Failed"}), None)
    [node] = found["TrainingRuntime", name]["spec"]["template"]["spec"]["replicatedJobs"]
    [pod], trainer = pod_templates(node), job["spec"]["trainer"]
    pet = {"NNODES": trainer["numNodes"], "NPROC_PER_NODE": trainer["numProcPerNode"]}
    pet |= {"MASTER_ADDR": f"{name}-node-0-0.{name}", "MASTER_PORT": 29500}
    variables = pod["spec"]["containers"][0]["env"]
    variables += _variables({f"PET_{key}": value for key, value in pet.items()})
    variables.append({"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": INDEX}})
    pod["spec"]["subdomain"] = name
    made = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": f"{name}-node-0"}}
    made["metadata"]["labels"] = {"jobset.sigs.k8s.io/jobset-name": name}
    spec = {"clusterIP": "None", "selector": {"refine/workload": name}}
    objects = _owned_by(job, _service(name, spec), made | {"spec": node["template"]["spec"]})
    kubectl("apply", "-f", "-", objects=objects)
    return None


def _variables(values):
    return [{"name": key, "value": str(value)} for key, value in values.items()]


def _service(name, spec):
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def _owned_by(job, *objects):
    owner = {key: job[key] for key in ("apiVersion", "kind")}
    owner |= {key: job["metadata"][key] for key in ("name", "uid")}
    for each in objects:
        each["metadata"]["ownerReferences"] = [owner]
    return objects


_RECONCILE = {"PyTorchJob": _pytorch_job, "TrainJob": _train_job}
