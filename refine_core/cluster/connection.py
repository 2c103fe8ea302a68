"""Reaching the API server that kubectl would, and what its errors mean."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from refine_core.errors import InputError, RefineError, TransientError, missing_extra

Object = dict[str, Any]
"""A Kubernetes object, as in its JSON."""

_TIMEOUT = (10, 60)


class NotFoundError(InputError):
    """There is no such object, or no such kind."""


class NoClusterError(InputError):
    """This machine is not set up for any cluster."""


class ForbiddenError(InputError):
    pass


class Cluster:
    def __init__(self, namespace: str | None) -> None:
        if find_spec("kubeflow") is None:
            raise NoClusterError(missing_extra("cluster", "Working with a cluster"))
        from kubeflow.training import TrainingClient
        from kubernetes import client

        configuration = client.Configuration()
        own_namespace = _load(configuration)
        configuration.retries = 1
        self.namespace, self._host = namespace or own_namespace, configuration.host
        self.sdk = TrainingClient(client_configuration=configuration, namespace=self.namespace)
        self.core, self.custom = self.sdk.core_api, self.sdk.custom_api

    def call(self, method: Callable[..., Any], **arguments: Any) -> Object:
        """Call one of the client's methods in this namespace."""
        with self.explained():
            reply = method(
                namespace=self.namespace,
                _preload_content=False,
                _request_timeout=_TIMEOUT,
                **arguments,
            )
            return dict(json.loads(reply.data))

    @contextmanager
    def explained(self) -> Iterator[None]:
        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except (ApiException, HTTPError, RuntimeError) as raised:
            # Kubeflow's SDK wraps whatever it meets.
            error = raised.__context__ if isinstance(raised, RuntimeError) else raised
            if isinstance(error, ApiException) and error.status:
                raise self._refusal(error) from None
            if not isinstance(error, ApiException | HTTPError):
                raise
            raise TransientError(
                f"The cluster at {self._host} gave no answer: {getattr(error, 'reason', error)}\n"
                "Check that `kubectl get pods` works, then run again."
            ) from None

    def _refusal(self, error: Any) -> RefineError:
        said = str(error.reason)
        with suppress(ValueError, KeyError, TypeError):
            said = json.loads(error.body)["message"]
        if error.status == 401:
            return InputError(f"The cluster at {self._host} refused the login. Renew it.")
        if error.status == 403:
            return ForbiddenError(f"The cluster refused: {said}")
        if error.status == 404:
            return NotFoundError(f"In the namespace {self.namespace}: {said}")
        if error.status == 429 or error.status >= 500:
            return TransientError(f"The cluster failed: {said}\nRun again.")
        return InputError(f"The cluster refused: {said}")


def _load(configuration: Any) -> str:
    """Fill in the configuration, and return its namespace."""
    from kubeflow.training.utils.utils import get_default_target_namespace
    from kubernetes import config

    file = os.environ.get("KUBECONFIG") or "~/.kube/config"
    has_file = any(Path(each).expanduser().is_file() for each in file.split(os.pathsep))
    try:
        if os.environ.get("KUBERNETES_SERVICE_HOST") and not has_file:
            config.load_incluster_config(configuration)
            return str(get_default_target_namespace())
        config.load_kube_config(file, client_configuration=configuration)
        return str(config.list_kube_config_contexts(file)[1]["context"].get("namespace", "default"))
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise NoClusterError(
            f"{file} names no cluster ({cause}). Set KUBECONFIG so that `kubectl get pods` works."
        ) from None


def program(name: str, purpose: str) -> str:
    if path := shutil.which(name):
        return path
    raise InputError(f"There is no `{name}` on the PATH. Install it: it is needed to {purpose}.")
