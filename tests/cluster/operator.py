"""Makes a PyTorchJob's pods and services as the training operator 1.9.4 does, by its source.

It is no test of the operator, but of our pod templates under the operator's rules.
"""

import json
import threading
from contextlib import suppress
from copy import deepcopy

from tests.kube import as_pod, get, kubectl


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
            found = get("pytorchjobs,pods")["items"]
            pods = {each["metadata"]["name"]: each for each in found if each["kind"] == "Pod"}
            for job in (each for each in found if each["kind"] == "PyTorchJob"):
                with suppress(AssertionError):  # The job may have just been deleted.
                    _reconcile(job, pods)


def _reconcile(job, pods):
    name, roles = job["metadata"]["name"], job["spec"]["pytorchReplicaSpecs"]
    before = job.get("status", {}).get("conditions", [{}])[-1].get("type")
    if before in ("Succeeded", "Failed"):
        return
    places = [
        (role, i)
        for role in ("Master", "Worker")
        for i in range(roles.get(role, {}).get("replicas", 0))
    ]
    state = "Running"
    for rank, (role, index) in enumerate(places):
        own = f"{name}-{role.lower()}-{index}"
        if own not in pods:
            kubectl("apply", "-f", "-", objects=_replica(job, own, role, index, rank, len(places)))
        elif (status := pods[own]["status"])["phase"] == "Failed":
            [end] = (each["state"]["terminated"] for each in status["containerStatuses"])
            if end["exitCode"] < 128:
                state = "Failed"
                break
            state = "Restarting"
            kubectl("delete", "pod", own, "--wait=false", "--ignore-not-found")
        elif status["phase"] == "Succeeded" and role == "Master":
            state = "Succeeded"
            break
    if state != before:
        patch = json.dumps({"status": {"conditions": [{"type": state, "status": "True"}]}})
        kubectl("patch", "pytorchjob", name, "--subresource=status", "--type=merge", "-p", patch)


def _replica(job, name, role, index, rank, count):
    about = job["metadata"]
    pod = as_pod(deepcopy(job["spec"]["pytorchReplicaSpecs"][role]["template"]), name)
    labels = {"job-name": about["name"], "replica-type": role.lower(), "replica-index": str(index)}
    labels = {f"training.kubeflow.org/{key}": value for key, value in labels.items()}
    pod["metadata"]["labels"] |= labels
    pod["spec"]["restartPolicy"] = "Never"
    [container] = (each for each in pod["spec"]["containers"] if each["name"] == "pytorch")
    [port] = (p["containerPort"] for p in container["ports"] if p["name"] == "pytorchjob-port")
    master = {"MASTER_ADDR": f"{about['name']}-master-0", "MASTER_PORT": port}
    pet = master | {
        "NNODES": count,
        "NPROC_PER_NODE": job["spec"]["nprocPerNode"],
        "NODE_RANK": rank,
    }
    values = master | {"WORLD_SIZE": count, "RANK": rank} | {f"PET_{k}": v for k, v in pet.items()}
    container["env"] += [{"name": key, "value": str(value)} for key, value in values.items()]
    spec = {"clusterIP": "None", "selector": labels, "ports": [{"port": port}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {
        k: about[k] for k in ("name", "uid")
    }
    for each in (pod, service):
        each["metadata"]["ownerReferences"] = [owner]
    return [service, pod]
