"""helm and kubectl, and a real API server on loopback that has no nodes."""

import json
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import yaml

from refine_core.config.ranks import reserve_port
from tests.helpers import ROOT

JOB_CHART, PLATFORM_CHART = ROOT / "charts/refine-job", ROOT / "charts/refine-platform"
VERSION = yaml.safe_load((JOB_CHART / "Chart.yaml").read_text())["appVersion"]
LAUNCHERS = ("pytorchjob", "trainjob", "job")


def program(name):
    return shutil.which(name) or pytest.skip(f"there is no `{name}` on the PATH")


def run(name, *arguments, input=None, ok=True):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
    assert ok in (None, done.returncode == 0), done.stdout + done.stderr
    return done.stdout if ok else done.stderr


def kubectl(*arguments, objects=None, text=None, **options):
    text = yaml.safe_dump_all(objects) if objects else text
    return run("kubectl", *arguments, input=text, **options)


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "-o", "json"))


def helm(verb, name, chart, values, *more, ok=True):
    return run("helm", verb, name, chart, "-f", "-", *more, input=yaml.safe_dump(values), ok=ok)


def unseen(name, values):
    """A job's values, with those that a render needs where it cannot see the platform."""
    image = {"registry": "", "tag": VERSION} | values.get("image", {})
    return {"output": f"s3://runs/{name}"} | values | {"image": image}


def render(chart, name="x", /, **values):
    values = unseen(name, values) if chart == JOB_CHART else values
    objects = filter(None, yaml.load_all(helm("template", name, chart, values), yaml.CSafeLoader))
    return [item for each in objects for item in each.get("items", [each])]


def one(objects, kind, name=None):
    [found] = [o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"])]
    return found


def pod_templates(value):
    """Every pod and pod template, at any depth."""
    if isinstance(value, dict) and "containers" in value.get("spec", {}):
        return [value]
    below = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [template for item in below for template in pod_templates(item)]


def as_pod(template, name):
    metadata = {key: template["metadata"].get(key, {}) for key in ("labels", "annotations")}
    metadata["name"] = name
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def until(look, seconds=60, pause=0.3):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


def apply_crds(path):
    """Apply the CRDs of a file or folder, and wait until the server lists their kinds.

    `kubectl wait` cannot do it: it fails on a CRD so new that its conditions are still null.
    """
    applied = kubectl("apply", "--server-side", "-f", path, "-o", "name").split()
    names = {name.partition("/")[2] for name in applied}
    until(lambda: names <= set(kubectl("api-resources", "-o", "name").split()))


def install_crds():
    folder = Path(os.environ.get("REFINE_CRD_DIR", "unset"))
    if not folder.is_dir():
        pytest.skip("REFINE_CRD_DIR does not name a folder with Kubeflow's and Prometheus's CRDs")
    apply_crds(folder)


def enter_namespace(kubeconfig, copy, monkeypatch):
    """Make a namespace that admits only `restricted` pods, and make it the current one."""
    shutil.copyfile(kubeconfig, copy)
    copy.chmod(0o600)
    monkeypatch.setenv("KUBECONFIG", str(copy))
    metadata = {"name": (name := f"test-{secrets.token_hex(4)}")}
    metadata["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}
    kubectl("create", "-f", "-", objects=[namespace])
    kubectl("config", "set-context", "--current", "--namespace", name)
    return name


class ApiServer:
    def __init__(self, folder):
        self._folder, self.kubeconfig, self._processes = folder, folder / "kubeconfig", []

    def __enter__(self):
        folder, token = self._folder, secrets.token_hex(16)
        key, certificate = folder / "key.pem", folder / "cert.pem"
        etcd, peers, port = (f"http://127.0.0.1:{reserve_port()}" for _ in range(3))
        address = port.replace("http", "https")
        request = (
            "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        run("openssl", *request.split(), "-keyout", key, "-out", certificate)
        (folder / "tokens.csv").write_text(
            f"{token},admin,admin,system:masters\nnobody,nobody,nobody\n"
        )
        cluster = {"server": address, "certificate-authority": str(certificate)}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd --unsafe-no-fsync --listen-client-urls={etcd} "
            f"--advertise-client-urls={etcd} --listen-peer-urls={peers}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            f"--secure-port={address.rpartition(':')[2]} --endpoint-reconciler-type=none "
            f"--tls-cert-file={certificate} --tls-private-key-file={key} "
            f"--token-auth-file={folder}/tokens.csv --authorization-mode=RBAC "
            f"--service-account-key-file={key} --service-account-signing-key-file={key} "
            "--service-account-issuer=test --service-cluster-ip-range=10.96.0.0/16 "
            # No controller is there to make service accounts, or to let go of claims.
            "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection",
        )
        ready = [program("kubectl"), "--kubeconfig", self.kubeconfig, "get", "--raw", "/readyz"]
        try:
            until(lambda: subprocess.run(ready, capture_output=True, check=False).returncode == 0)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self, name, arguments):
        with (self._folder / f"{name}.log").open("wb") as log:
            command = [program(name), *arguments.split()]
            self._processes.append(subprocess.Popen(command, stdout=log, stderr=log))

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()
