"""A finished run. Opening one reads only JSON, and so runs none of its code."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from jinja2 import Template

from refine_core.api.arguments import path_text, require_stage
from refine_core.api.rows import jsonl_of
from refine_core.audit.gates import Outcome
from refine_core.audit.report import schema, tables
from refine_core.audit.report.page.render import PAGE
from refine_core.audit.report.verdict import verdict_of
from refine_core.audit.stats.intervals import Metric
from refine_core.config.job import Job
from refine_core.config.sections import sections_of
from refine_core.config.tools import ToolUse
from refine_core.errors import InputError, excerpt, suggest
from refine_core.methods.registry import migrate_report, model_stage
from refine_core.runs.asking import ask_apart, ask_run
from refine_core.runs.export.contents import Dtype
from refine_core.runs.export.exporter import export_run, require_trust
from refine_core.runs.record import RunRecord
from refine_core.stages.base import is_own_audit
from refine_core.storage.workspace import Workspace

# Notebooks would take a user's `$` for mathematics.
_HTML = """<div class="tex2jax_ignore mathjax_ignore"><p><strong>{{ lines[0] }}</strong></p><ul>
{% for line in lines[1:] %}<li>{{ line }}</li>{% endfor %}</ul>
{% for table in tables %}<table><thead><tr>
{% for cell in table.header %}<th>{{ cell }}</th>{% endfor %}</tr></thead><tbody>
{% for row in table.rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</tbody></table>{% endfor %}<p>Run: <code>{{ location }}</code></p></div>"""


class Result:
    """A run's audit and its models. `train` and `load_run` make it."""

    def __init__(self, workspace: Workspace, record: RunRecord, stage: str | None) -> None:
        self._workspace, self._record, self._stage = workspace, record, stage
        self._audit = f"{stage}.audit" if stage else "audit"
        folder = workspace.pull(f"{self._audit}/{schema.FILE}").parent
        self._report = schema.Report.read(folder, migrate_report)

    @property
    def location(self) -> str:
        """The run's folder, or its address on S3."""
        return self._workspace.store.uri()

    @property
    def metrics(self) -> dict[str, Metric]:
        """Of the final model, each with its 95% interval."""
        return dict(self._report.metrics)

    @property
    def baselines(self) -> dict[str, dict[str, Metric]]:
        """The metrics of each model in `audit.baselines`."""
        return {name: dict(own) for name, own in self._report.baselines.items()}

    @property
    def gates(self) -> list[Outcome]:
        return [*self._report.gates]

    @property
    def passed(self) -> bool:
        """Whether no gate failed."""
        return all(gate.passed for gate in self._report.gates)

    @property
    def verdict(self) -> str:
        """The audit in sentences, one on each line."""
        verdict = verdict_of(self._report)
        gates = [f"{'passed' if g.passed else 'FAILED'} {g.gate}: {g.reason}." for g in self.gates]
        return "\n".join([verdict.headline, *gates, *verdict.points])

    @property
    def stages(self) -> dict[str, dict[str, Any]]:
        """The summary of each stage that is done, in the run's order."""
        return {
            name: dict(x.summary) for name, x in self._record.stages.items() if x.state == "done"
        }

    @property
    def report(self) -> Path:
        """The audit's page."""
        return self._pull(self._audit, PAGE)

    @cached_property
    def job(self) -> Job:
        """As it was run, with this run as its output."""
        return self._record.stored_job().model_copy(update={"output": self.location})

    @property
    def model(self) -> Path:
        """The final model's folder. One on S3 is downloaded."""
        return self.model_of(None)

    def model_of(self, stage: str | None) -> Path:
        return self._pull(self._with_model(stage), "model")

    def load_model(
        self, stage: str | None = None, *, trust_remote_code: bool = False
    ) -> tuple[Any, Any]:
        """The transformers model, on a GPU if there is one, and its tokenizer."""
        require_trust(self._record, self.location, trust_remote_code)
        from transformers import (
            AutoModelForCausalLM,
            AutoModelForSeq2SeqLM,
            AutoModelForSequenceClassification,
            AutoTokenizer,
        )

        from refine_core.models.loading import ModelSpec, device, loading, whole_model

        spec = ModelSpec.of(self.job, str(self.model_of(stage)))
        spec = replace(spec, trust_remote_code=trust_remote_code)
        trusted, names = spec.trust_remote_code, "".join(spec.config.architectures or ())
        kind: Any = AutoModelForCausalLM
        if "ForSequenceClassification" in names:
            kind = AutoModelForSequenceClassification
        elif spec.is_seq2seq:
            kind = AutoModelForSeq2SeqLM
        with loading(spec) as folder:
            model = whole_model(kind, folder, spec.dtype_name, trusted)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        return model.to(device()).eval(), tokenizer

    def ask(self, question: str, **options: Any) -> str | None:
        """As `refine ask`, whose options it takes by name."""
        if not isinstance(question, str) or not (question.strip() or options.get("row")):
            raise InputError(f"The question is {excerpt(question)}. Give it as text.")
        if isinstance(row := options.get("row"), dict):
            options["row"] = jsonl_of([row], "row").decode()
        self._require_same(self._stage or model_stage(self.job))
        has_tools = any(isinstance(x, ToolUse) and x.has_tools for _, x in sections_of(self.job))
        return (ask_apart if has_tools else ask_run)(self.location, question, options, self._stage)

    def export(
        self,
        output: str | Path,
        *,
        stage: str | None = None,
        dtype: Dtype = "fp32",
        adapter: bool = False,
        base_model: str | Path | None = None,
        trust_remote_code: bool = False,
    ) -> str:
        """As `refine export`. It returns the export's folder, or its address on S3."""
        if dtype not in get_args(Dtype):
            raise InputError(f"dtype is {excerpt(dtype)}. {suggest(str(dtype), get_args(Dtype))}")
        self._require_same(stage := self._with_model(stage))
        return export_run(
            self.location,
            path_text("output", output),
            stage=stage,
            dtype=dtype,
            adapter=adapter,
            base_model=None if base_model is None else path_text("base_model", base_model),
            trust_remote_code=trust_remote_code,
        )

    def _with_model(self, stage: str | None) -> str:
        """That stage, or else the one whose model the metrics are of."""
        require_stage("stage", stage)
        stage = stage or self._stage or model_stage(self.job)
        if stage not in self.stages or not self._workspace.store.list(f"{stage}/model"):
            known = [name for name in self.stages if self._workspace.store.list(f"{name}/model")]
            raise InputError(
                f"{self.location} has no model of a stage {stage!r}. "
                + (suggest(stage, known) if known else "Give its job with `redo`.")
            )
        return stage

    def _pull(self, stage: str, name: str) -> Path:
        self._require_same(stage)
        return self._workspace.pull(f"{stage}/{name}")

    def _require_same(self, stage: str) -> None:
        """Else these metrics would be taken for those of another model."""
        now = RunRecord.read(self._workspace).stages.get(stage)
        if not now or now.token != self._record.stages[stage].token:
            raise InputError(
                f"The stage {stage} of {self.location} has been redone since this result was "
                "read. Open the run again with `load_run`."
            )

    def _shown(self) -> tuple[list[str], list[tables.Table]]:
        warnings = [f"Warning: {warning}" for warning in self._report.warnings]
        found = [tables.overview(self._report), tables.gains(self._report)]
        headline, *points = self.verdict.splitlines()
        whose = f"{self._audit}: " * bool(self._stage)
        return [whose + headline, *points, *warnings], [*filter(None, found)]

    def __repr__(self) -> str:
        lines, found = self._shown()
        parts = ["\n  ".join(lines), *(_aligned([each.header, *each.rows]) for each in found)]
        return "\n\n".join([*parts, f"Run: {self.location}"])

    def _repr_html_(self) -> str:
        lines, found = self._shown()
        template: Template = Template(_HTML, autoescape=True)
        return template.render(lines=lines, tables=found, location=self.location)


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def load_run(location: str | Path, stage: str | None = None) -> Result:
    """Open a finished run, from its folder or its address on S3.

    With `stage`, or if such a gate has ended the run, it is of a pipeline stage's own audit.
    """
    require_stage("stage", stage)
    record = RunRecord.read(workspace := Workspace.at(path_text("location", location)))
    audited = [name.removesuffix(".audit") for name in record.stages if is_own_audit(name)]
    if stage is not None and stage not in audited:
        known = suggest(stage, audited) if audited else "Leave the stage out."
        raise InputError(f"{location} has no stage {stage!r} with an audit of its own. {known}")
    if stage is None:
        done = (name for name in audited if record.stages[f"{name}.audit"].state == "done")
        for result in (Result(workspace, record, name) for name in done):
            if not result.passed:
                return result
    record.require_done([f"{stage}.audit"] if stage else record.stages, location)
    return Result(workspace, record, stage)
