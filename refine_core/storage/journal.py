"""Results that are stored as they come, so that a stage that generates can resume and be shared."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from refine_core.config.ranks import Ranks
from refine_core.retries import poll
from refine_core.storage.files import json_digest
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import Store
from refine_core.telemetry.progress import Progress

logger = logging.getLogger(__name__)

JOURNALS = "partial"
_LONGEST_PAUSE = 5.0
_PATIENCE_SECONDS = 300.0

Compute = Callable[[list[int], Callable[[float], None]], Iterable[Any]]
"""Gives JSON for each of a batch's rows, and reports its progress in rows."""


@dataclass(frozen=True)
class Journal:
    """Without a store it remembers nothing."""

    store: Store | None = None
    key: str = ""
    ranks: Ranks = Ranks()  # noqa: RUF009

    def open(self, request: Any, title: str | None = None) -> "Results":
        """Return what is known of one request: any JSON that decides its results."""
        if self.store is None:
            return Results(None, "", Ranks())
        results = Results(self.store, f"{self.key}/{json_digest(request)[:24]}", self.ranks)
        if title and results.rows:
            logger.info(f"{title}: {len(results.rows)} results are stored already")
        return results


UNKEPT = Journal()


class Results:
    """The results of one request, by row number.

    Ranks meet only in the store, so none can time out while another is slow.
    """

    def __init__(self, store: Store | None, key: str, ranks: Ranks) -> None:
        self._store, self._key, self._ranks = store, key, ranks
        self._read: set[str] = set()
        self.rows: dict[int, Any] = {}
        self._refresh()

    def work(
        self, batches: Sequence[list[int]], compute: Compute, title: str | None = None
    ) -> list[Any]:
        """Compute this rank's batches, wait for the others', and return all rows in order.

        If the others' stop coming, this rank computes them too, so it never waits for ever.
        """
        own, count = self._left(self._ranks.share_of(batches)), self._ranks.count
        title = f"{title} (one of {count} ranks)" if title and count > 1 else title
        longest = 0.0
        with Progress(title, sum(map(len, own))) as progress:
            for batch in own:
                started = time.monotonic()
                self.add(dict(zip(batch, compute(batch, progress.advance), strict=True)))
                longest = max(longest, time.monotonic() - started)
        is_alive = True
        while left := self._left(batches):
            patience = _PATIENCE_SECONDS + 2 * longest if is_alive else 0
            if not (is_alive := poll(self._refresh, patience, _LONGEST_PAUSE)):
                self.add(dict(zip(left[-1], compute(left[-1], lambda _: None), strict=True)))
        return [self.rows[row] for row in sorted(self.rows)]

    def add(self, rows: Mapping[int, Any]) -> None:
        if self._store:
            key = f"{self._key}/{min(rows)}-{self._ranks.rank}.json"
            self._store.write(key, json.dumps(list(rows.items())).encode())
            self._read.add(key)
        self.rows.update(rows)

    def _left(self, batches: Sequence[list[int]]) -> list[list[int]]:
        left = ([row for row in batch if row not in self.rows] for batch in batches)
        return [batch for batch in left if batch]

    def _refresh(self) -> bool:
        """Read what was stored since, and return whether any row is new."""
        if not (store := self._store):
            return False
        keys, known = sorted(store.list(self._key).keys() - self._read), len(self.rows)
        self._read.update(keys)
        for key, content in zip(keys, in_threads(store.read, keys, 16), strict=True):
            try:
                self.rows.update(dict(json.loads(content or b"")))
            except (ValueError, TypeError):
                logger.warning(f"{store.uri(key)} is damaged, so its results are made again.")
        return len(self.rows) > known
