"""Starting an engine's own server, or the gateway, on a model that may be on S3."""

import logging
import os
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from refine_core.config.environment import API_KEY
from refine_core.config.job import Engine
from refine_core.errors import InputError, missing_extra
from refine_core.models.adapters import Adapter
from refine_core.models.names import TINY, check_engine, check_model_name, has_vllm
from refine_core.storage.hub import WEIGHTS, WEIGHTS_FOR_VLLM, download_model

logger = logging.getLogger(__name__)

_VLLM_KEY = "VLLM_API_KEY"
# With one of these, the engine may want other files than the usual ones.
_OTHER_FILES = re.compile(r"--(revision|download.dir|load.format|config|hf.token)(=|$)")


@dataclass(frozen=True)
class Server:
    model: str
    name: str
    host: str
    port: int
    more: Sequence[str] = ()
    """Further arguments for the engine."""

    def run(self, engine: Engine) -> None:
        if self.model in TINY:
            raise InputError(f"{self.model} has no files to serve. Serve a run's <stage>/model.")
        check_engine(engine, self.model)
        on_vllm = engine == "vllm" or (engine == "auto" and has_vllm())
        if not on_vllm and find_spec("uvicorn") is None:
            raise missing_extra("serve", "The engine transformers")
        if Adapter.fetch(location := check_model_name(self.model)):
            from refine_core.models.loading import ModelSpec, whole_location

            trusted = "--trust-remote-code" in self.more
            location = whole_location(ModelSpec(location, trust_remote_code=trusted))
        (self._vllm if on_vllm else self._transformers)(location, self._announced_key())

    def run_abstaining(self, engine: Engine) -> None:
        """`model` may also be a run."""
        from refine_core.runs.certified import certified_model

        location, certificate = certified_model(self.model)
        check_engine(engine, location)
        if not (find_spec("uvicorn") and find_spec("starlette")):
            raise missing_extra("serve", "--abstain")
        with _bound(self.host, self.port) as listener:
            key = self._announced_key()
            from refine_core.models.loading import ModelSpec
            from refine_core.serving.gateway.server import serve

            spec = ModelSpec(location, precision=certificate.precision, engine=engine)
            serve(spec, certificate, self.more, listener, self.name, key)

    def _announced_key(self) -> str:
        # Whoever sets only vLLM's own variable does not want an open server either.
        variable = next((name for name in (API_KEY, _VLLM_KEY) if name in os.environ), API_KEY)
        key = os.environ.get(variable, "").strip()
        asks = f"the key in {variable}" if key else f"no key, as {API_KEY} is not set"
        logger.info(f"Loading {self.name}, to serve it on port {self.port} with {asks}.")
        return key

    def _vllm(self, location: str, key: str) -> None:
        if not any(map(_OTHER_FILES.match, self.more)):
            download_model(location, WEIGHTS_FOR_VLLM)
        # In the environment, the key shows in no list of processes and in no log.
        environment = {"VLLM_NO_USAGE_STATS": "1", **os.environ, _VLLM_KEY: key}
        command = [sys.executable, "-P", "-m", "refine_core.serving.vllm_server"]
        arguments = [*self._arguments(location), f"--served-model-name={self.name}", *self.more]
        os.execve(sys.executable, [*command, *arguments], environment)

    def _transformers(self, location: str, key: str) -> None:
        import typer
        from transformers.cli.serve import Serve
        from transformers.cli.serving import server

        from refine_core.generation.loading import load_chat
        from refine_core.models.loading import ModelSpec, require_language_model
        from refine_core.serving.gate import Gate

        spec = ModelSpec(location, trust_remote_code="--trust-remote-code" in self.more)
        load_chat(spec)  # Explains a wrong name or a missing chat template.
        fix = "Score a reply with `refine ask RUN QUESTION --reply TEXT`, or give --engine vllm."
        require_language_model(spec, fix)
        download_model(location, WEIGHTS)
        build = server.build_server

        def build_gated(*parts: Any, **named: Any) -> Any:
            return Gate(build(*parts, **named), self.name, location, key)

        server.build_server = build_gated
        (command := typer.Typer(add_completion=False)).command()(Serve)
        dtype = f"--dtype={spec.dtype_name}"
        command([*self._arguments(location), dtype, *self.more], prog_name="transformers serve")

    def _arguments(self, location: str) -> list[str]:
        return [location, f"--host={self.host}", f"--port={self.port}"]


def _bound(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a taken port fails at once. It does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[
            0
        ]
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        cause = f"Cannot listen on {host}, port {port}: {error}."
        raise InputError(f"{cause} Give another --host or --port.") from None
    return listener
