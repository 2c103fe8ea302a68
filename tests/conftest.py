import os

# Test processes run side by side, and torch's threads would spin against each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from refine_core.errors import InputError
from refine_core.sandbox.run import require_sandbox
from tests.scripted_server import ScriptedServer

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")

# No test may reach the store or the cluster of whoever runs it.
for name in [
    name
    for name in os.environ
    if name.startswith(("AWS_", "PET_", "KUBERNETES_", "HELM_NAMESPACE", "HELM_KUBE"))
]:
    del os.environ[name]
os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.environ["KUBECONFIG"] = os.devnull


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def sandbox():
    try:
        require_sandbox()
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("REFINE_SCRATCH", str(folder := tmp_path_factory.mktemp("scratch")))
    return folder


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("REFINE_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report
