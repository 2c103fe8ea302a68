"""Connections to a store: whom they trust, and whether they go through a proxy."""

import ipaddress
import os
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import certifi
import urllib3

from refine_core.errors import InputError

TRANSIENT_STATUS = (408, 429, 500, 502, 503, 504)


def pool(url: str, retries: urllib3.Retry | bool) -> urllib3.PoolManager:
    name = "AWS_CA_BUNDLE" if os.environ.get("AWS_CA_BUNDLE") else "SSL_CERT_FILE"
    authorities = os.environ.get(name) or certifi.where()
    if not os.path.isfile(authorities):  # noqa: PTH113
        raise InputError(f"{name} names {authorities}, which is not a file. Correct or unset it.")
    options: dict[str, Any] = {"maxsize": 32, "ca_certs": authorities, "retries": retries}
    options["timeout"] = urllib3.Timeout(connect=10, read=60)
    if not (proxy := proxy_for(url)):
        return urllib3.PoolManager(**options)
    try:
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
        return urllib3.ProxyManager(parts._replace(auth=None).url, proxy_headers=login, **options)
    except ValueError:  # Not quoted, since it may hold a password.
        raise InputError(
            "HTTPS_PROXY is not valid. Write it as http://HOST:PORT, or add the store to NO_PROXY."
        ) from None


def proxy_for(url: str) -> str | None:
    """Only what has TLS and a public name or address goes through one."""
    parts = urlsplit(url)
    if parts.scheme != "https" or _is_local(parts.hostname or ""):
        return None
    proxy = getproxies_environment().get("https")
    return None if not proxy or proxy_bypass(parts.netloc) else proxy


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".svc", ".cluster.local"))
