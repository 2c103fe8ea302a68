"""What the gateway has decided, beside what its audit would expect."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client import generate_latest as exposition

from refine_core.audit.abstaining.certificate import Certificate, Decision
from refine_core.telemetry.catalog import GATEWAY, PREFIX

_ANSWERED, _UNFAMILIAR = "answered", "unfamiliar_question"
_CONFIDENCES = (*(tenth / 10 for tenth in range(1, 10)), 0.95, 0.99, 1.0)
_SECONDS = (0.01, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self, certificate: Certificate) -> None:
        self._registry = CollectorRegistry()
        self.requests = Counter(
            "http_requests",
            "Requests, named as vLLM's.",
            ("handler", "status"),
            registry=self._registry,
        )
        self.open_choices = self._new(Gauge, "gateway_open_choices")
        self._decisions = self._new(Counter, "gateway_decisions_total")
        self._confidence = self._new(Histogram, "gateway_confidence", buckets=_CONFIDENCES)
        self._seconds = self._new(Histogram, "gateway_reply_seconds", buckets=_SECONDS)
        # A rate misses the value that a series starts at.
        for outcome in (_ANSWERED, "low_confidence", _UNFAMILIAR):
            self._decisions.labels(outcome)
        audited = self._new(Gauge, "gateway_audited_ratio")
        audited.labels(_ANSWERED).set(certificate.coverage)
        audited.labels(_UNFAMILIAR).set(certificate.unfamiliar_rate)
        self._new(Gauge, "gateway_unfamiliar_bound_ratio").set(certificate.unfamiliar_bound)
        self._new(Gauge, "gateway_threshold").set(certificate.threshold)
        self._new(Gauge, "gateway_max_error_ratio").set(certificate.max_error)

    def count(self, decision: Decision) -> None:
        self._decisions.labels(decision.reason or _ANSWERED).inc()
        if decision.confidence is not None:
            self._confidence.observe(decision.confidence)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """A request that fails, or whose client leaves, does not count."""
        started = time.monotonic()
        yield
        self._seconds.observe(time.monotonic() - started)

    def text(self) -> bytes:
        """With the process's own registry, which has vLLM's metrics."""
        return exposition(self._registry) + exposition(REGISTRY)

    def _new(self, kind: Any, name: str, **more: Any) -> Any:
        entry = GATEWAY[name]
        return kind(PREFIX + name, entry.help, entry.labels, registry=self._registry, **more)
