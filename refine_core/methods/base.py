"""What a method gives the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics.groups import group_column
from refine_core.context import Context, J
from refine_core.data.overlap import seen_in_training
from refine_core.data.records import Problem
from refine_core.data.remarks import remark
from refine_core.data.sources import R, Splits, digest
from refine_core.grading.trace import read_structure
from refine_core.models.names import check_model_name
from refine_core.stages.base import Stage
from refine_core.storage.mirror import is_s3
from refine_core.telemetry.progress import say, warn

if TYPE_CHECKING:
    from refine_core.stages.dry_run import DryRun

_ASK_TRIES = 4


@dataclass(frozen=True)
class Inputs:
    """What a job reads from outside, found without loading a model."""

    hashes: dict[str, str]
    """A hex digest by the job key that names the input, or a derived fact in words."""
    rows: dict[str, int] = field(default_factory=dict)
    graded: dict[str, Sequence[Problem]] = field(default_factory=dict)
    """By their key, the problems whose golds the grader will get."""
    learns_from_gold: bool = False


@dataclass(frozen=True)
class Method(Generic[J]):
    job: type[J]
    stages: Callable[[J], list[Stage[J]]]
    inputs: Callable[[J], Inputs]
    """Loads the job's data, and raises `InputError` for what would fail later."""
    rehearse: Callable[[J, "DryRun"], None]
    """Gives the check each stage's rows."""
    ask: Callable[[Context[J], str], str]
    """Answers a question, given the context of the last stage that trained."""
    converse: Callable[[Context[J], str], None] | None = None
    """The same, with a person's feedback from standard input."""
    steer: Callable[[Context[J], str, bool, int], str] | None = None
    """The same, given whether the answer is to be bad, and how many rounds it gets."""


def ask_model(context: Context[Any], question: str, six_blocks: bool = False) -> str:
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
        elif six_blocks and not read_structure(answer.whole).well_formed:
            fault = "is not in six blocks"
        else:
            return answer.whole
        is_greedy = job.audit.temperature == 0 or answer.whole in tried
        tried.append(answer.whole)
        if is_greedy or len(tried) == _ASK_TRIES:
            warn(f"The answer {fault}.")
            return answer.whole
        say(f"That answer {fault}. Sampling another.")


def data_inputs(splits: Splits[R], job: AuditedJob, **more_hashes: str) -> Inputs:
    audited = [r if isinstance(r, Problem) else r.last_question() for r in splits.eval]
    group_column(audited, job.audit.group_by)
    if seen := sum(seen_in_training(splits.eval, splits.train)):
        remark(f"{seen} of the {len(splits.eval)} rows of data.eval are also in data.train.")
    for problem in job.gates_in_vain():
        remark(problem)
    if job.judge and not job.judge.url and not is_s3(job.judge.model):
        check_model_name(job.judge.model)
    return Inputs(
        {"data.train": digest(splits.train), "data.eval": digest(splits.eval), **more_hashes},
        {"data.train": len(splits.train), "data.eval": len(splits.eval)},
        {"data.eval": audited},
    )


def rewarding_gold(inputs: Inputs, problems: Sequence[Problem]) -> Inputs:
    return replace(inputs, graded={"data.train": problems} | inputs.graded, learns_from_gold=True)
