"""The platform on the cluster of REFINE_TEST_KUBECONFIG, in a namespace of its own.

REFINE_TEST_VALUES names a file of values for it, with the images. A cluster that has no default
storage class needs three free volumes of 5Gi.
"""

import os
from contextlib import ExitStack

import pytest
import yaml

from refine_core.cluster.platform import forwarded
from tests import kube
from tests.cluster.enforcer import enforced, has_private_network
from tests.cluster.tools import PATIENCE

SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}


class Platform:
    def __init__(self, namespace, forwards):
        self.namespace, self._forwards = namespace, forwards
        # The test cluster's CNI enforces no network policy.
        self.guards = has_private_network() and forwards.enter_context(enforced(namespace))

    def install(self, **models):
        own = {"resources": SMALL, "volume": {"size": "5Gi"}}
        values = {"minio": own, "prometheus": own, "monitoring": {"scrapeSeconds": 2}}
        values |= {
            "models": models,
            "modelDefaults": {"engine": "transformers", "resources": SMALL},
        }
        more = ("--install", "--wait", f"--timeout={PATIENCE}s")
        more += ("-f", os.environ["REFINE_TEST_VALUES"])
        kube.helm("upgrade", "refine", kube.PLATFORM_CHART, values, *more)

    def url(self, part, port):
        local = self._forwards.enter_context(forwarded(self.namespace, f"refine-{part}", port))
        return f"http://127.0.0.1:{local}"


@pytest.fixture(scope="package")
def platform(tmp_path_factory):
    for name in ("REFINE_TEST_KUBECONFIG", "REFINE_TEST_VALUES"):
        if not os.environ.get(name):
            pytest.skip(f"{name} is not set")
    copy = tmp_path_factory.mktemp("kube") / "kubeconfig"
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        namespace = kube.enter_namespace(os.environ["REFINE_TEST_KUBECONFIG"], copy, patch)
        stack.callback(kube.kubectl, "delete", "namespace", namespace, "--wait=false")
        stack.callback(lambda: print(kube.kubectl("get", "pods,events")))
        kube.install_crds()
        (made := Platform(namespace, stack)).install()
        yield made


@pytest.fixture
def values(tmp_path):
    """Gives the flags for a file of job values. All pods may share two cores."""

    def write(**more):
        own = {"resources": SMALL, "env": {"OMP_NUM_THREADS": 1}} | more
        (path := tmp_path / "values.yaml").write_text(yaml.safe_dump(own))
        return "--values", path

    return write
