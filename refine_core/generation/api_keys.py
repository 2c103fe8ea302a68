"""Which API key an endpoint gets."""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from refine_core.config.environment import API_KEY, API_KEY_HOSTS
from refine_core.config.job import Endpoint
from refine_core.errors import InputError

_PLATFORMS_SERVER = re.compile("refine-[-a-z0-9]+")


class KeyRefusedError(InputError):
    pass


def key_for(endpoint: Endpoint) -> str:
    """Empty if it gets none."""
    if endpoint.api_key_env is None or _is_withheld(endpoint):
        return ""
    return os.environ.get(endpoint.api_key_env, "").strip()


def how_to_give_key(endpoint: Endpoint) -> str:
    if _is_withheld(endpoint):
        return (
            f"{API_KEY} goes only to the hosts in {API_KEY_HOSTS}, which in a pod are the "
            "platform's. Put this server's key in another variable, as with the chart's "
            "envSecrets, and name that in its api_key_env."
        )
    if endpoint.api_key_env is None:
        return "It gets none. Name the variable that holds its key in its api_key_env."
    return f"Set {endpoint.api_key_env}."


def check_shared_key(endpoints: Mapping[str, Endpoint], fix: str) -> None:
    """Refuse to send the default key to several servers, unless each of them names it."""
    users = {
        key: own
        for key, own in endpoints.items()
        if own.url and own.api_key_env == API_KEY and key_for(own)
    }
    is_said = _hosts() or all("api_key_env" in own.model_fields_set for own in users.values())
    if len({*map(_server_of, users.values())}) > 1 and not is_said:
        listed = " and ".join(f"{key} ({own.url})" for key, own in users.items())
        raise InputError(
            f"{API_KEY} is set, and would go to several servers: {listed}. {fix} "
            f"Or list the hosts that it is for in {API_KEY_HOSTS}."
        )


def _server_of(endpoint: Endpoint) -> object:
    """The servers of a platform with the default name have one key, and so count as one."""
    parts = urlsplit(endpoint.url or "")
    if _PLATFORMS_SERVER.fullmatch(parts.hostname or ""):
        return "platform"
    return parts.scheme, parts.hostname, _port_of(endpoint)


def _port_of(endpoint: Endpoint) -> int:
    parts = urlsplit(endpoint.url or "")
    return parts.port or (443 if parts.scheme == "https" else 80)


def _hosts() -> list[str]:
    hosts = os.environ.get(API_KEY_HOSTS, "").lower().replace(",", " ").split()
    if address := next((host for host in hosts if "/" in host), None):
        raise InputError(f"{API_KEY_HOSTS} has the address {address}. Write HOST or HOST:PORT.")
    return hosts


def _is_withheld(endpoint: Endpoint) -> bool:
    """A `*` in a host stands for no dot, or `refine-*` would also be `refine-x.example.com`."""
    host, hosts = urlsplit(endpoint.url or "").hostname or "", _hosts()
    is_listed = any(
        fnmatchcase(name, pattern) and name.count(".") == pattern.count(".")
        for name in (host, f"{host}:{_port_of(endpoint)}")
        for pattern in hosts
    )
    return endpoint.api_key_env == API_KEY and bool(hosts) and not is_listed
