"""Whether a job's model servers answer, and have their models."""

import os
import re
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from refine_core.config.environment import API_KEY, SERVER_PATIENCE
from refine_core.config.job import Endpoint, Job
from refine_core.config.sections import sections_of
from refine_core.errors import Faults, InputError, TransientError, suggest
from refine_core.generation.api_keys import KeyRefusedError, check_shared_key
from refine_core.methods.registry import Part, parts_of, stages_of
from refine_core.runs.checks.findings import Findings, Target
from refine_core.stages.base import Stage

_SERVICE = re.compile(r"[a-z][-a-z0-9]*|.+\.svc(\.cluster\.local)?")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")


def endpoints_of(job: Job, stages: Sequence[Stage[Any]]) -> dict[str, Endpoint]:
    """Those that the stages use, served or not."""
    names = [stage.name for stage in stages]
    found = ((part, used_by(part, names)) for part in parts_of(job))
    return {part.key(key): own for part, used in found for key, own in used.items()}


def used_by(part: Part, stages: Sequence[str]) -> dict[str, Endpoint]:
    """The endpoints of these stages, by the keys of the part's own job."""
    reads = {read for name, stage in part.stages.items() if name in stages for read in stage.reads}
    if not getattr(part.job, "uses_teacher", True):
        reads.discard("teacher")
    found = {key: own for key, own in sections_of(part.job) if isinstance(own, Endpoint)}
    return {key: own for key, own in found.items() if key.partition(".")[0] in reads}


def endpoints_to_ask(
    job: Job, stages: Sequence[Stage[Any]], target: Target, found: Findings
) -> dict[str, Endpoint]:
    """The served ones of these stages. None gets a key that may be another's.

    A stage that is done counts too, since the key may have been set for its server.
    """
    served = {key: own for key, own in endpoints_of(job, stages).items() if own.url}
    if not served:
        return {}
    try:
        check_shared_key(
            endpoints_of(job, stages_of(job)),
            "Give each its own api_key_env: the variable that holds its key, or null for none.",
        )
    except InputError as error:
        if target.is_here:
            found.faults.add(error)
            return {}
        # A pod has its own keys.
        return {
            key: own.model_copy(update={"api_key_env": None}) if own.api_key_env == API_KEY else own
            for key, own in served.items()
        }
    return served


def shares_a_key(job: Job) -> bool:
    with (faults := Faults()).caught():
        check_shared_key(endpoints_of(job, stages_of(job)), "")
    return bool(faults.found)


def check_endpoint(key: str, endpoint: Endpoint, target: Target, found: Findings) -> None:
    from refine_core.generation.endpoint import EndpointGenerator

    host = urlsplit(endpoint.url or "").hostname or ""
    is_loopback, waits = bool(_LOOPBACK.fullmatch(host)), bool(os.environ.get(SERVER_PATIENCE))
    if not is_loopback and _SERVICE.fullmatch(host) and not (target.is_here and _is_known(host)):
        return _check_service(key, host, target, waits, found)
    if is_loopback and not target.is_here:
        found.warnings.append(f"{key}.url: in a pod, {host} is the pod itself. Name a Service.")
    try:
        EndpointGenerator(endpoint).probe()
    except (InputError, TransientError) as error:
        if not target.is_here and isinstance(error, TransientError | KeyRefusedError):
            # A pod has its own network and its own key.
            found.warnings.append(f"{key}: {error} It will be checked again from the pod.")
        elif isinstance(error, TransientError) and waits:
            found.warnings.append(f"{key}: {endpoint.url} is not up yet. Its stage will wait.")
        else:
            found.faults.add(type(error)(f"{key}: {error}"))
        return None
    return found.lines.append(f"{key}: {endpoint.url} serves {endpoint.model}")


def _check_service(key: str, host: str, target: Target, waits: bool, found: Findings) -> None:
    """A model may be installed after the job that waits for it."""
    if target.when == "now" and not waits:
        cause = f"there is no host {host!r}. Correct it, or run the job where that Service is."
        found.faults.add(InputError(f"{key}.url: {cause}"))
    elif target.when == "now":
        found.warnings.append(f"{key}.url: there is no host {host!r} yet. Its stage will wait.")
    elif target.services and "." not in host and host not in target.services:
        found.warnings.append(
            f"{key}.url: the namespace has no Service {host!r}, so the job would wait for one. "
            + suggest(host, target.services)
        )
    else:
        found.lines.append(f"{key}: {host} will be checked from the pod")


def _is_known(host: str) -> bool:
    try:
        socket.getaddrinfo(host, None)
    except (socket.gaierror, UnicodeError):
        return False
    return True
