"""What a method gives the runner."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from refine_core.audit.job import AuditedJob
from refine_core.context import Context
from refine_core.grading.trace import read_structure
from refine_core.stages.base import Stage

logger = logging.getLogger(__name__)

A = TypeVar("A", bound=AuditedJob)
_ASK_TRIES = 4


def ask_model(context: Context[Any], question: str) -> str:
    """Put the bare question to the stage's model, sampled as in its audit until one is whole."""
    from refine_core.generation.local import LocalGenerator
    from refine_core.models.loading import ModelSpec

    job = context.job
    generator = LocalGenerator.load(ModelSpec.of(job, context.model_of(context.stage)), 1)
    prompt = [{"role": "user", "content": question}]
    tried: list[str] = []
    while True:
        seed = (job.seed + len(tried)) % 2**32
        [answer] = generator.generate([prompt], job.audit.sampling(seed))
        if answer.truncated:
            fault = f"was cut off at audit.max_tokens={job.audit.max_tokens}"
        elif job.six_blocks and not read_structure(answer.whole).well_formed:
            fault = "is not in six blocks"
        else:
            return answer.whole
        is_greedy = job.audit.temperature == 0 or answer.whole in tried
        tried.append(answer.whole)
        if is_greedy or len(tried) == _ASK_TRIES:
            logger.warning(f"The answer {fault}.")
            return answer.whole
        logger.info(f"That answer {fault}. Sampling another.")


@dataclass(frozen=True)
class Method(Generic[A]):
    """A training method. A package registers it under the entry point group `refine.methods`."""

    job: type[A]
    """Its settings, and its metrics."""
    stages: Callable[[A], Sequence[Stage[Any]]]
    """The recipe. It is called often, so it reads no data. The last stage is the audit."""
    starter: str | Path = "{}"
    """What `refine init` starts from: YAML, or a file of it."""
    ask: Callable[..., str | None] = ask_model
    """Answers `refine ask`, given the context of the last stage that trained and the question."""
