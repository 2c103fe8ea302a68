"""Acting as one of the platform's accounts."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import yaml

from tests.kube import kubectl, pod_templates


@contextmanager
def acting_as(account, folder, **cluster):
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    config["users"][0]["user"] = {"token": kubectl("create", "token", account).strip()}
    config["clusters"][0]["cluster"] |= cluster
    (path := folder / f"{account}.kubeconfig").write_text(yaml.safe_dump(config))
    path.chmod(0o600)
    with patch.dict(os.environ, KUBECONFIG=str(path)):
        yield


def issuer_settings(objects):
    containers = [each for pod in pod_templates(objects) for each in pod["spec"]["containers"]]
    [issuer] = (each for each in containers if each["name"] == "issuer")
    return json.loads(issuer["command"][-1])
