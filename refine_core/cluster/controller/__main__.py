"""`python -m refine_core.cluster.controller PLATFORM METRICS_PORT`, in the platform's namespace."""

import logging
import socket
import sys
import time

from prometheus_client import CollectorRegistry, start_http_server

from refine_core.cluster.connection import Cluster
from refine_core.cluster.controller.reconciler import Reconciler
from refine_core.errors import RefineError, TransientError
from refine_core.retries import retry
from refine_core.signals import stop_on_sigterm
from refine_core.telemetry.messages import print_message

_ROUND_SECONDS = 3
_PATIENCE_SECONDS = 300


def main(platform: str, port: int) -> None:
    reconciler = Reconciler(Cluster(None), platform)
    reconciler.pods.start_watching()
    retry(reconciler.reconcile_all, TransientError, _PATIENCE_SECONDS)
    # Only now, or a scrape would take every job for cancelled.
    (registry := CollectorRegistry()).register(reconciler.collector)
    start_http_server(port, "::" if socket.has_dualstack_ipv6() else "0.0.0.0", registry)
    while True:
        time.sleep(_ROUND_SECONDS)
        retry(reconciler.reconcile_all, TransientError, _PATIENCE_SECONDS)


if __name__ == "__main__":
    try:
        with stop_on_sigterm():
            main(sys.argv[1], int(sys.argv[2]))
    except RefineError as error:
        print_message(logging.ERROR, str(error))
        sys.exit(error.exit_code)
