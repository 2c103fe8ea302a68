"""Asking a judge, which is never asked the same thing twice."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from refine_core.config.environment import scratch
from refine_core.errors import InputError
from refine_core.generation.connect import connect
from refine_core.generation.generator import Completion, Prompt, Sampling
from refine_core.judges.settings import JudgeSettings
from refine_core.models.names import model_identity
from refine_core.storage.files import json_digest
from refine_core.storage.journal import Journal
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import FolderStore, Store
from refine_core.telemetry import meter

logger = logging.getLogger(__name__)

CACHE = "judge-cache"
_THREADS = 16


def machine_cache(settings: JudgeSettings) -> Store:
    """Two servers may give one name to different models, so each address has its own."""
    return FolderStore(scratch() / CACHE / json_digest(settings.url)[:16])


@dataclass(frozen=True)
class Judge:
    """Each reply is a file in `store`, named after the model, its settings and the prompt."""

    settings: JudgeSettings
    store: Store
    how: Mapping[str, Any] = field(default_factory=dict)
    """Fields of a local judge's `ModelSpec`."""

    def ask(self, prompts: Sequence[Prompt], title: str) -> list[Completion]:
        """A prompt that is too long for the judge gets a `refusal`, unless all are."""
        own = self.settings
        asker = [model_identity(own), own.max_tokens, own.temperature]
        keys = [f"{CACHE}/{json_digest([asker, prompt])}.json" for prompt in prompts]
        distinct = dict(zip(keys, prompts, strict=True))
        stored = zip(distinct, in_threads(self._read, distinct, _THREADS), strict=True)
        replies = {key: reply for key, reply in stored if reply}
        if replies:
            logger.info(f"{title}: {len(replies)} of {len(distinct)} replies are in the cache")
        if new := {key: prompt for key, prompt in distinct.items() if key not in replies}:
            replies |= self._generate(new, title)
        if replies and all(reply.refusal for reply in replies.values()):
            raise InputError(f"The judge refused every prompt. {replies[keys[0]].refusal}")
        return [replies[key] for key in keys]

    def _generate(self, prompts: dict[str, Prompt], title: str) -> dict[str, Completion]:
        """Until the last reply is in, a journal keeps them."""
        own, journal = self.settings, Journal(self.store, f"{CACHE}/{json_digest([*prompts])}")
        sampling = Sampling(own.max_tokens, own.temperature, skip_refused=True)
        with connect(own, journal, **self.how) as generator, meter.phase("judge"):
            replies = generator.generate([*prompts.values()], sampling, title)
        by_key = dict(zip(prompts, replies, strict=True))

        def keep(key: str) -> None:
            self.store.write(key, json.dumps(asdict(by_key[key])).encode())

        in_threads(keep, (key for key, reply in by_key.items() if not reply.refusal), _THREADS)
        self.store.delete(journal.key)
        return by_key

    def _read(self, key: str) -> Completion | None:
        with suppress(ValueError, TypeError):  # What is absent or damaged is asked again.
            return Completion(**json.loads(self.store.read(key) or b""))
        return None
