"""python -m refine_core.cluster.keys SETTINGS, as the chart refine-platform starts it."""

import json
import logging
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

from prometheus_client import CollectorRegistry, Gauge, start_http_server

from refine_core.cluster.connection import Cluster
from refine_core.cluster.keys.issuer import Issuer, Settings
from refine_core.cluster.keys.namespace import Namespace
from refine_core.cluster.keys.users import Users

_PAUSE_SECONDS, _REFRESH_SECONDS, _METRICS_PORT = 3, 20, 9400
_STORE, _ROOT_KEY, _VOLUME = "127.0.0.1:9000", Path("/root-key"), Path("/data")


def volume_metrics(volume: Path) -> CollectorRegistry:
    registry = CollectorRegistry()
    size = Gauge("refine_store_size_bytes", "The size of the store's volume.", registry=registry)
    free = Gauge("refine_store_free_bytes", "What is left of it.", registry=registry)
    size.set_function(lambda: shutil.disk_usage(volume).total)
    free.set_function(lambda: shutil.disk_usage(volume).free)
    return registry


def main(settings: Settings, has_store: bool) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Process 1 would ignore it.
    users = Users(_STORE, _ROOT_KEY) if has_store else None
    namespace = Namespace(Cluster(None), settings.platform)
    issuer, is_ready, refreshed = Issuer(settings, namespace, users), False, time.monotonic()
    while True:
        if time.monotonic() > refreshed + _REFRESH_SECONDS:
            issuer.refresh()
            refreshed = time.monotonic()
        # The pod is ready once this port is open, and so it stays whatever fails later.
        if issuer.step() and not is_ready:
            registry = volume_metrics(_VOLUME) if has_store else CollectorRegistry()
            everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
            start_http_server(_METRICS_PORT, everywhere, registry)
            is_ready = True
        namespace.wait(_PAUSE_SECONDS)


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    main(has_store=given.pop("has_store"), settings=Settings(**given))
