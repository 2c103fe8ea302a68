"""A release of refine-platform, and reaching its store from outside the cluster."""

import base64
import os
import re
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

from refine_core.cluster.connection import Cluster, NotFoundError, program
from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError, TransientError
from refine_core.retries import poll

DEFAULT = "refine"
_SERVICE = re.compile(r"([a-z][-a-z0-9]*)(?:\.([-a-z0-9]+)\.svc(?:\.cluster\.local)?)?")
_FORWARD_SECONDS = 60
USUAL_SETTINGS = {"runs": "s3://runs", "uploads": "s3://data/uploads"}
"""The chart's defaults, for when there is no cluster to ask."""


class Platform:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self._cluster, self.name = cluster, name
        try:
            self.settings = self._config("platform")
        except NotFoundError:
            raise InputError(
                f"The namespace {cluster.namespace} has no platform {name!r}. Check --namespace "
                f"and --platform, or run: helm install {name} charts/refine-platform"
            ) from None

    @contextmanager
    def store(self) -> Iterator[None]:
        """Within this, `s3://` leads where it does for a job's pods."""
        values = {k: v for k, v in self._config("store").items() if k.startswith("AWS_")}
        if name := self.settings["storeSecret"]:
            secret = self._cluster.call(self._cluster.core.read_namespaced_secret, name=name)
            values |= {k: base64.b64decode(v).decode() for k, v in secret.get("data", {}).items()}
        # Where the jobs have a cloud identity, the user's own key is the only one.
        hidden = "AWS_" if name else "AWS_ENDPOINT_URL"
        address = urlsplit(values["AWS_ENDPOINT_URL"])
        with ExitStack() as stack:
            if (service := _SERVICE.fullmatch(address.hostname or "")) and address.scheme == "http":
                namespace = service[2] or self._cluster.namespace
                port = stack.enter_context(forwarded(namespace, service[1], address.port or 80))
                values["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
            # Copies are kept by the store's address, which is new each time.
            values["REFINE_SCRATCH"] = stack.enter_context(tempfile.TemporaryDirectory())
            own = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
            own |= {k: v for k, v in os.environ.items() if k == "AWS_CA_BUNDLE"}
            own |= {k: v for k, v in values.items() if k.startswith(("AWS_", "REFINE_"))}
            with patch.dict(os.environ, own, clear=True):
                yield

    def _config(self, part: str) -> dict[str, str]:
        read = self._cluster.core.read_namespaced_config_map
        return dict(self._cluster.call(read, name=f"{self.name}-{part}")["data"])


@contextmanager
def forwarded(namespace: str, service: str, remote: int) -> Iterator[int]:
    """kubectl ends when one connection breaks, so it is started again for as long as needed."""
    port, ended = reserve_port(), threading.Event()
    command = [program("kubectl", f"reach {service}, which is only inside the cluster")]
    command += ["port-forward", f"--namespace={namespace}", "--address=127.0.0.1"]
    command += [
        f"--pod-running-timeout={_FORWARD_SECONDS}s",
        f"service/{service}",
        f"{port}:{remote}",
    ]
    environment = dict(os.environ)  # Its login may use AWS keys of the user's own.

    with tempfile.TemporaryFile() as errors:

        def start() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=errors, env=environment
            )

        def keep_up(process: subprocess.Popen[bytes]) -> None:
            while not ended.wait(0.2):
                if process.poll() is not None and listened.is_set():
                    process = start()
            process.kill()
            process.wait()

        def outcome() -> str | None:
            return "listening" if _is_listening(port) else None if first.poll() is None else "ended"

        first, listened = start(), threading.Event()
        (keeper := threading.Thread(target=keep_up, args=(first,), daemon=True)).start()
        try:
            if poll(outcome, _FORWARD_SECONDS, 0.1) != "listening":
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip()
                raise TransientError(
                    f"Cannot forward a port to {service}: {said or 'no answer'}\n"
                    f"Check that it runs: kubectl get pods --namespace {namespace}"
                )
            listened.set()
            yield port
        finally:
            ended.set()
            keeper.join()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)  # Not every system refuses a client of a port that is only reserved.
        return probe.connect_ex(("127.0.0.1", port)) == 0
