"""The runner's metrics port, which also answers `/healthz`."""

import json
import logging
import math
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from refine_core.config.environment import (
    LAST_SCRAPE,
    METRICS_PORT,
    run_label,
    seconds,
    whole_number,
)
from refine_core.errors import InputError
from refine_core.telemetry.catalog import CATALOG, PREFIX
from refine_core.telemetry.progress import duration

if TYPE_CHECKING:
    from prometheus_client import Metric

logger = logging.getLogger(__name__)

# After that, and one scrape, an ended stage's curves end too, where they would run on flat.
_KEPT_SECONDS = 120
_REPLY_SECONDS = 0.5


class Exporter:
    def __init__(self, run: str, is_on: bool = False) -> None:
        self._run, self.is_on = run, is_on
        self.has_stored = False
        """Whether this start, or the one before it, has put new lasting work in the output."""
        self._lock, self._scraped = threading.Lock(), threading.Event()
        self._stages: dict[str, dict[tuple[str, ...], float]] = {}
        self._ended: dict[str, float] = {}

    def record(self, stage: str, name: str, value: float, *labels: str) -> None:
        with self._lock:
            self._stages.setdefault(stage, {})[name, *labels] = value

    def is_set(self, name: str) -> bool:
        """Whether a metric is other than 0 for any stage."""
        with self._lock:
            return any(values.get((name,)) for values in self._stages.values())

    def read_from(self, stage: str, lines: IO[bytes]) -> None:
        """Take in what a worker sends, until it ends."""
        with lines, suppress(ValueError):  # A killed worker may leave half a line.
            for line in lines:
                values = {tuple(key): value for key, value in json.loads(line)}
                with self._lock:
                    self._stages.setdefault(stage, {}).update(values)

    def end(self, stage: str) -> None:
        self._ended[stage] = time.monotonic()

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        with self._lock:
            for stage, values in self._stages.items():
                is_old = time.monotonic() - self._ended.get(stage, math.inf) > _KEPT_SECONDS
                for (name, *labels), value in [*values.items()]:
                    kind = CATALOG[name]
                    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    if name not in families:
                        names = ["run", "stage", *kind.labels]
                        families[name] = family(PREFIX + name, kind.help, labels=names)
                    families[name].add_metric([self._run, stage, *labels], value)
                    if is_old and not kind.lasting:
                        del values[name, *labels]
            self._scraped.set()
        return iter(families.values())

    def await_scrape(self) -> None:
        """The last values would else be lost with the process."""
        if not self.is_on:
            return
        with self._lock:
            self._scraped.clear()
        logger.info(
            f"Waiting up to {duration(seconds(LAST_SCRAPE))} for a scrape of the last metrics."
        )
        if self._scraped.wait(seconds(LAST_SCRAPE)):
            time.sleep(_REPLY_SECONDS)


def _with_health(metrics: WSGIApplication, exporter: Exporter) -> WSGIApplication:
    def serve(request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] != "/healthz":
            return metrics(request, start)
        start("200 OK", [("Content-Type", "application/json")])
        return [json.dumps({"has_stored": exporter.has_stored}).encode()]

    return serve


@contextmanager
def exporting(name: str) -> Iterator[Exporter]:
    """Serve the metrics if the environment names a port."""
    port = whole_number(METRICS_PORT, 1, 65_535, default=0)
    exporter = Exporter(run_label(name), is_on=bool(port))
    exporter.record("", "start_timestamp_seconds", time.time())
    if not port:
        yield exporter
        return
    from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

    seconds(LAST_SCRAPE)  # A bad value shows now, and not at the end.
    (registry := CollectorRegistry()).register(exporter)
    try:
        everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
        server, _ = start_http_server(port, everywhere, registry)
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {port}: {error.strerror}. Pick another {METRICS_PORT}."
        ) from None
    server.set_app(_with_health(make_wsgi_app(registry), exporter))
    try:
        yield exporter
    finally:
        server.shutdown()
        server.server_close()
