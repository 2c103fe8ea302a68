"""The generator and the learned critic of a run, opened for use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from refine_core.context import Context
from refine_core.generation.connect import connect, open_model
from refine_core.generation.generator import Completion, Generator, Sampling
from refine_core.methods.refiner.frozen import Demonstration, Prompted
from refine_core.methods.refiner.prompts import Request, critic_input, generator_input, user
from refine_core.methods.refiner.rounds import Attempt, Critic, Try, Writer
from refine_core.methods.refiner.settings import RefinerJob
from refine_core.methods.refiner.tasks.feedback import Feedback
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.storage.journal import UNKEPT, Journal
from refine_core.telemetry import meter

K = TypeVar("K")
V = TypeVar("V")


class Models:
    """The audit holds two models at once, and vLLM would take the whole device for one."""

    def __init__(self, context: Context[RefinerJob], verifier: Verifier, kept: bool = True) -> None:
        self._context, self._job, self._verifier, self._kept = context, context.job, verifier, kept

    @contextmanager
    def trained(self, stage: str, sampling: Sampling) -> Iterator[Writer]:
        with self._open(stage, sampling) as asked:
            ask = asked if sampling.temperature else remembered(asked)

            def write(requests: Sequence[Request]) -> list[Try]:
                replies = ask([generator_input(self._verifier, request) for request in requests])
                return [Try(reply.text.strip(), reply.truncated) for reply in replies]

            yield write

    @contextmanager
    def frozen(self, shown: Sequence[Demonstration], sampling: Sampling) -> Iterator[Writer]:
        own = self._job.generator
        assert own
        how: dict[str, Any] = self._job.model_dump(include={"precision", "trust_remote_code"})
        with connect(own, self._journal("generator"), engine="transformers", **how) as model:
            write = Prompted(model, self._verifier, own, shown, sampling).write
            yield write if sampling.temperature else remembered(write)

    @contextmanager
    def critic(self, sampling: Sampling) -> Iterator[Critic]:
        """Nothing is remembered, or its check on golds would change its later batches."""
        with self._open("critic", sampling) as ask:

            def criticise(attempts: Sequence[Attempt]) -> list[Feedback]:
                replies = ask([critic_input(self._verifier, a.question, a.steps) for a in attempts])
                return [self._verifier.wording.parse(reply.text) for reply in replies]

            yield criticise

    @contextmanager
    def _open(
        self, stage: str, sampling: Sampling
    ) -> Iterator[Callable[[Sequence[str]], Sequence[Completion]]]:
        from refine_core.models.loading import ModelSpec

        spec = ModelSpec.of(self._job, self._context.model_of(stage))
        spec, size = replace(spec, engine="transformers"), self._job.audit.batch_size
        model: Generator

        def ask(texts: Sequence[str]) -> list[Completion]:
            title = f"replies of {stage}" if self._kept else None
            with meter.phase("sample"):
                return model.generate([[user(text)] for text in texts], sampling, title)

        with open_model(spec, size, self._journal(stage)) as model:
            yield ask

    def _journal(self, name: str) -> Journal:
        return self._context.journal(name) if self._kept else UNKEPT


def remembered(work: Callable[[Sequence[K]], Sequence[V]]) -> Callable[[Sequence[K]], list[V]]:
    """A greedy model is asked nothing twice."""
    known: dict[K, V] = {}

    def once(keys: Sequence[K]) -> list[V]:
        if new := [key for key in dict.fromkeys(keys) if key not in known]:
            known.update(zip(new, work(new), strict=True))
        return [known[key] for key in keys]

    return once
