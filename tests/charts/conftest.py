import pytest

from tests import kube
from tests.real.conftest import bucket, minio  # noqa: F401


@pytest.fixture(scope="package")
def api_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kube")
    with kube.ApiServer(folder) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(server.kubeconfig))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        kube.install_crds()
        yield server


@pytest.fixture
def namespace(api_server, tmp_path, monkeypatch):
    return kube.enter_namespace(api_server.kubeconfig, tmp_path / "kubeconfig", monkeypatch)


@pytest.fixture
def accept(namespace):
    """Have the server judge objects, and the pods and Jobs that a controller would make of them."""

    def check(objects, ok=True):
        made = [kube.as_pod(t, f"pod-{i}") for i, t in enumerate(kube.pod_templates(objects))]
        for runtime in (each for each in objects if each["kind"] == "TrainingRuntime"):
            spec = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
            job = {"apiVersion": "batch/v1", "kind": "Job", "spec": spec}
            made.append(job | {"metadata": runtime["metadata"]})
        strictly = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")
        return kube.kubectl("create", *strictly, "-f", "-", objects=objects + made, ok=ok)

    return check
