"""What a method gives the runner."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

import typer

from refine_core.audit.abstaining.certificate import Certificate
from refine_core.audit.job import AuditedJob
from refine_core.audit.settings import Audit
from refine_core.config.job import Job
from refine_core.context import Context
from refine_core.data.records import Problem, transcript
from refine_core.errors import InputError, RefineError, excerpt
from refine_core.generation.generator import Prompt
from refine_core.grading.trace import read_structure
from refine_core.rollouts.play import play
from refine_core.rollouts.players import TokenPlayer
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.stages.base import Stage

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator
    from refine_core.models.loading import ModelSpec

logger = logging.getLogger(__name__)

A = TypeVar("A", bound=AuditedJob)
_ASK_TRIES = 4
_GIVE_ROW = "If it needs columns of a row, give them as --row '{\"NAME\": VALUE}'."


def ask_model(
    context: Context[Any],
    question: str,
    *,
    row: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Further columns for the environment's reset."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="A system prompt; else the one that all audited rows had.")
    ] = None,
    no_abstain: Annotated[
        bool, typer.Option("--no-abstain", help="Answer even where the audit's guarantee ends.")
    ] = False,
) -> str:
    """Put the question to the stage's model, which abstains if its audit certified a threshold.

    Else it is asked as in the audit, until an answer is whole.
    """
    from refine_core.generation.local import LocalGenerator
    from refine_core.models.loading import ModelSpec

    job, model = context.job, context.model_of(context.stage)
    opening = () if system is None else ({"role": "system", "content": system},)
    problem = Problem(0, question, None, None, opening, _columns(row, job.audit) if row else {})
    spec, prompt = ModelSpec.of(job, model), job.audit.prompt(problem)
    if certificate := Certificate.read(Path(model)):
        prompt = certificate.prompt(problem.prompt)
        if certificate.threshold is not None:
            return _answer_or_decline(spec, certificate, prompt, no_abstain)
        if not no_abstain:
            logger.warning(f"No threshold guards this answer, as {certificate.advice}")
    generator = LocalGenerator.load(spec, 1)
    if job.audit.has_tools:
        return _episode(generator, problem, job)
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


def _answer_or_decline(
    spec: "ModelSpec", certificate: Certificate, prompt: Prompt, no_abstain: bool
) -> str:
    from refine_core.generation.local import LocalGenerator

    decision = certificate.screen(prompt)
    if no_abstain or not decision:
        generator = LocalGenerator.load(replace(spec, precision=certificate.precision), 1)
        [answer] = generator.generate([prompt], certificate.sampling(prompt), logprobs=True)
        if not decision:
            decision = certificate.decide(answer)
            logger.info(
                f"The calibrated confidence is {decision.confidence:.3f}. From "
                f"{certificate.threshold:g} up, the error is held to {certificate.max_error:g}."
            )
        if no_abstain and decision.abstained:
            logger.warning("The audit's guarantee does not cover this answer.")
        if no_abstain or not decision.abstained:
            return answer.whole
    logger.info("--no-abstain shows the answer all the same, with no guarantee.")
    return str(decision.message)


def _columns(row: str, settings: Audit) -> dict[str, Any]:
    if not settings.environment:
        raise InputError("This run has no environment to give a row to. Leave out --row.")
    with suppress(ValueError, RecursionError):
        if isinstance(columns := json.loads(row), dict):
            return columns
    raise InputError(f"--row is {excerpt(row)}. Write a JSON object, such as '{{\"seed\": 1}}'.")


def _episode(generator: "TokenGenerator", problem: Problem, job: AuditedJob) -> str:
    """Its calls, their results and the replies, each after its label."""
    toolbox = Toolbox(job.audit)
    [episode] = episodes = toolbox.start([problem], [0], job.seed)
    if episode.fault:
        raise InputError(f"No episode was played, as {episode.fault}\n{_GIVE_ROW}")
    play(episodes, TokenPlayer(generator, logprobs=False), toolbox, job.audit.sampling(job.seed))
    toolbox.add_rewards(episodes)
    if episode.fault:
        raise RefineError(f"The episode did not end, as {episode.fault}")
    if key := {"length": "max_tokens", "max_turns": "max_turns"}.get(episode.finish_reason):
        logger.warning(f"The episode was cut off at audit.{key}={getattr(job.audit, key)}.")
    lines = [("question", episode.problem.question)] * (episode.problem != problem)
    lines += transcript(episode.turns)
    lines += [("reward", f"{episode.earned:g}")] if episode.earned is not None else []
    return "\n".join(f"{label}: {text}" for label, text in lines)


def options_of(ask: Callable[..., Any]) -> dict[str, Parameter]:
    parameters = signature(ask).parameters
    return {name: own for name, own in parameters.items() if own.kind == own.KEYWORD_ONLY}


def put_question(
    ask: Callable[..., str | None],
    method: str,
    context: Context[Any],
    question: str,
    options: Mapping[str, Any],
) -> str | None:
    takes_any = any(own.kind == own.VAR_KEYWORD for own in signature(ask).parameters.values())
    if not takes_any and (stray := [name for name in options if name not in options_of(ask)]):
        flag = f"--{stray[0]}".replace("_", "-")
        raise InputError(f"`method: {method}` has no such option. Leave out {flag}.")
    return ask(context, question, **options)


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
    """Answers `refine ask`, given the context of its `model_stage` and the question."""
    _: KW_ONLY
    model_stage: str | None = None
    """The stage that makes its final model, unless that is the last before the audit."""
    is_policy: bool = True
    """Whether that model writes answers, so that a pipeline trains on from it."""
    needs_own_audit: bool = False
    """Whether a pipeline runs its audit too, as a plain audit of that model would say little."""


@dataclass(frozen=True)
class Part:
    """Some of a job's stages, with a job that they can be checked as before any has run."""

    job: Job
    stages: Mapping[str, Stage[Any]]
    """As that job has them, by their names in the run."""
    key: Callable[[str], str] = str
    """From a key of that job to the whole job's."""
    reworded: Callable[[str], str] = str
    """The same for a message."""


@dataclass(frozen=True, kw_only=True)
class Composite(Method[A]):
    """A method whose job lists other methods."""

    job_class: Callable[[dict[str, Any]], type[Job]]
    """The subclass of `job` that reads these values."""
    schema_class: Callable[[], type[Job]]
    final_stage: Callable[[A], str]
    parts: Callable[[A], Sequence[Part]]
