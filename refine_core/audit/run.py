"""Running an audit: of responses, of a Generator, or as the last stage of a job."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refine_core.audit.page import write_page
from refine_core.audit.report import Metrics, Report, group_column, response_row, score, summarise
from refine_core.audit.settings import Audit
from refine_core.data.records import Problem, Response
from refine_core.inference.connect import open_model
from refine_core.inference.generator import Generator
from refine_core.stages import Context, Summary
from refine_core.storage.files import write_jsonl
from refine_core.storage.workspace import Workspace
from refine_core.telemetry import meter
from refine_core.telemetry.progress import warn

if TYPE_CHECKING:
    from refine_core.inference.local import OwnGenerator

ExtraMetrics = Callable[["OwnGenerator", Sequence[Response]], Metrics]

CONFIDENCE_REQUEST = (
    "After your answer, say how likely it is to be right on a last line of the form "
    "`Confidence: X/10`, where X is a whole number from 0 to 10."
)
_TRUNCATED_WARNING_SHARE = 0.1
_FILES = ("responses.jsonl", "report.html", "report.json")


def respond(
    generator: Generator, problems: Sequence[Problem], settings: Audit, seed: int, title: str
) -> list[Response]:
    group_column(problems, settings.group_by)
    repeated = [problem for problem in problems for _ in range(settings.samples)]
    request = f"\n\n{CONFIDENCE_REQUEST}" if settings.ask_confidence else ""
    prompts = [replace(p, question=p.question + request).prompt for p in repeated]
    with meter.phase("sample"):
        completions = generator.generate(prompts, settings.sampling(seed), title)
    if (cut := sum(c.truncated for c in completions)) >= _TRUNCATED_WARNING_SHARE * len(prompts):
        warn(f"{cut} of {len(prompts)} responses were cut off at max_tokens={settings.max_tokens}.")
    distinct = {(p.id, c.whole) for p, c in zip(repeated, completions, strict=True)}
    if settings.samples > 1 and len(distinct) == len(problems):
        warn("The samples of each problem are all the same. Set a temperature above 0.")
    return [
        Response(p.id, p.question, p.gold, c.text, c.reasoning, c.tokens, c.truncated, p.columns)
        for p, c in zip(repeated, completions, strict=True)
    ]


def audit_responses(
    responses: Sequence[Response],
    subject: str,
    settings: Audit,
    folder: Path | None,
    extra: Metrics | None = None,
    baselines: dict[str, Metrics] | None = None,
) -> Report:
    """Grade and measure the responses, and write the audit's files if there is a folder."""
    with meter.phase("grade"):
        rows = score(responses, settings.rules)
    report = summarise(rows, subject, settings.rules, settings.group_by)
    report = replace(report, metrics=(extra or {}) | report.metrics, baselines=baselines or {})
    if folder:
        lines = (
            response_row(row.response, report.group_by)
            | {name: getattr(row.grade, name) for name in ("extracted", "verdict", "confidence")}
            for row in rows
        )
        write_jsonl(folder / "responses.jsonl", lines)
        write_page(report, rows, folder)
        report.write(folder)
    return report


def audit_into(
    workspace: Workspace, responses: Sequence[Response], subject: str, settings: Audit
) -> Report:
    """Audit responses outside a run."""
    report = audit_responses(responses, subject, settings, workspace.folder)
    workspace.push(workspace.folder / name for name in _FILES)
    return report


def audit_stage(
    context: Context[Any],
    final_stage: str,
    problems: Sequence[Problem],
    settings: Audit,
    extra: ExtraMetrics | None = None,
) -> Summary:
    """Audit each baseline into a folder of its name, and then the final model.

    All ranks sample and call `extra`; the first one grades.
    """
    from refine_core.inference.models import ModelSpec

    def audit(stage: str, folder: Path, baselines: dict[str, Metrics]) -> Metrics:
        spec = ModelSpec.of(context.job, context.model_of(stage))
        with open_model(spec, settings.batch_size, context.journal(stage)) as generator:
            responses = respond(
                generator, problems, settings, context.job.seed, f"audit of {stage}"
            )
            more = extra(generator, responses) if extra else None
        if not context.ranks.leads:
            return {}
        subject = f"{context.job.name} ({stage} model)"
        return audit_responses(responses, subject, settings, folder, more, baselines).metrics

    before = {name: audit(name, context.folder / name, {}) for name in settings.baselines}
    audit(final_stage, context.folder, before)
    return {"problems": len(problems), "responses": len(problems) * settings.samples}
