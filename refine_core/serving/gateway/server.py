"""Starting and stopping the gateway."""

import asyncio
import logging
import signal
import socket
from collections.abc import Sequence

import uvicorn

from refine_core.audit.abstaining.certificate import Certificate
from refine_core.models.loading import ModelSpec
from refine_core.models.names import has_vllm
from refine_core.serving.gateway import on_transformers, on_vllm
from refine_core.serving.gateway.answering import Answerer
from refine_core.serving.gateway.app import Gateway
from refine_core.signals import handling

logger = logging.getLogger(__name__)

# Kubernetes kills a pod 30 seconds after SIGTERM.
_DRAIN_SECONDS = 20


def serve(
    spec: ModelSpec,
    certificate: Certificate,
    arguments: Sequence[str],
    listener: socket.socket,
    name: str,
    key: str,
) -> None:
    """Serve until SIGTERM, and then end the open requests. `arguments` are for the engine."""
    uses_vllm = spec.engine == "vllm" or (
        spec.engine == "auto" and has_vllm() and not spec.is_seq2seq
    )
    engine = on_vllm if uses_vllm else on_transformers

    async def run() -> None:
        async with engine.open_sampler(spec, arguments) as sampler:
            config = uvicorn.Config(
                Gateway(Answerer(certificate, sampler), name, key),
                lifespan="off",
                ws="none",
                log_level="warning",
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            listener.listen()
            logger.info(
                f"Serving {name} in {certificate.precision}. It answers at a calibrated confidence "
                f"of {certificate.threshold:.3g} or more, as for {certificate.coverage:.0%} of the "
                f"audit's questions, with an error of at most {certificate.max_error:g}."
            )
            # uvicorn raises the signal again once it has stopped.
            with handling(signal.SIGTERM, lambda: None):
                await uvicorn.Server(config).serve([listener])

    asyncio.run(run())
