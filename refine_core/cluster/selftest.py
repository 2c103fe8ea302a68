"""`helm test` of refine-platform: uses each part from inside the cluster, as a job would."""

import json
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import urllib3

from refine_core.config.authorities import trust_extra_authorities
from refine_core.config.job import Endpoint
from refine_core.errors import InputError, RefineError
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Sampling
from refine_core.storage.credentials import KEY, SECRET
from refine_core.storage.s3 import S3Store

_DASHBOARDS = 3


def _store(address: str) -> None:
    store, key = S3Store(address), f".test-{secrets.token_hex(8)}"
    store.write(key, b"test")
    content = store.read(key)
    store.delete(key)
    if content != b"test":
        raise RefineError("it gave back other bytes than were written.")


def _reader(address: str) -> None:
    """The model servers' key is in the variables READER_AWS_ACCESS_KEY_ID and so on."""
    names = (KEY, SECRET, "AWS_SESSION_TOKEN")
    with patch.dict(os.environ, {name: os.environ.get(f"READER_{name}", "") for name in names}):
        reader = S3Store(address)
    store, key = S3Store(address), f".test-{secrets.token_hex(8)}"
    store.write(key, b"test")
    try:
        if reader.read(key) != b"test":
            raise RefineError("it cannot read what was written.")
        for attempt in (partial(reader.write, key, b"other"), partial(reader.delete, key)):
            with suppress(InputError):
                attempt()
        if store.read(key) != b"test":
            raise RefineError("it can write or delete. Give store.readSecret a key that cannot.")
    finally:
        store.delete(key)


def _model(url: str, name: str) -> None:
    generator = EndpointGenerator(Endpoint(model=name, url=url, timeout=120, retries=2))
    generator.generate([[{"role": "user", "content": "Hello"}]], Sampling(2))
    if urllib3.request("GET", f"{url}/models", timeout=10).status != 401:
        raise RefineError("it answers without a key.")


def _prometheus(url: str) -> None:
    if not _get(f"{url}/api/v1/rules")["data"]["groups"]:
        raise RefineError("it has not loaded the alerts.")
    for target in _get(f"{url}/api/v1/targets")["data"]["activeTargets"]:
        if "server" in target["labels"] and target["health"] == "down":
            raise RefineError(f"it cannot scrape {target['labels']['pod']}: {target['lastError']}")


def _grafana(url: str) -> None:
    login = urllib3.make_headers(basic_auth=f"admin:{os.environ['GRAFANA_PASSWORD']}")
    if len(found := _get(f"{url}/api/search?tag=refine", login)) < _DASHBOARDS:
        raise RefineError(f"it has {len(found)} of {_DASHBOARDS} dashboards.")
    _get(f"{url}/api/datasources/uid/prometheus/health", login)


def _get(url: str, headers: dict[str, str] | None = None) -> Any:
    reply = urllib3.request("GET", url, headers=headers, timeout=30)
    if reply.status != 200:
        raise RefineError(f"{url} answered with HTTP {reply.status}.")
    return reply.json()


def _checks(parts: dict[str, Any]) -> Iterator[tuple[str, Callable[[], None]]]:
    yield from ((address, partial(_store, address)) for address in parts["stores"])
    if "reader" in parts:
        yield "the model servers' key only reads", partial(_reader, parts["reader"])
    yield from ((url, partial(_model, url, name)) for url, name in parts["models"].items())
    for name, check in (("prometheus", _prometheus), ("grafana", _grafana)):
        if name in parts:
            yield parts[name], partial(check, parts[name])


def main(parts: dict[str, Any]) -> int:
    trust_extra_authorities()
    failed = False
    for name, check in _checks(parts):
        try:
            check()
            print(f"ok      {name}")
        except (RefineError, urllib3.exceptions.HTTPError) as error:
            print(f"FAILED  {name}: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
