"""A `method: distill` job, and the metrics of its audit."""

from collections.abc import Iterator
from typing import ClassVar, Self

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics.catalog import MetricSpec, section
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import figures_of, on_answers, on_reasoning
from refine_core.config.distill import Distill
from refine_core.config.job import Endpoint

_METRICS = {
    "teacher_kl": MetricSpec(
        "KL from the model to its teacher, in nats per token of the model's own answer",
        -1,
        "number",
        by_group=True,
    ),
    "teacher_loss": MetricSpec("Mean loss per token of the teacher's answer", -1, "amount"),
    "teacher_agreement": MetricSpec(
        "Responses with the teacher's final answer, where it gave one", 1, by_group=True
    ),
    "teacher_accuracy": MetricSpec("The teacher's own right answers to the same problems"),
}
_CLOSENESS = {
    "teacher_kl": "On its own answers, the model's KL to the teacher is {} nats per token.",
    "teacher_loss": "On the teacher's answers, the model's loss is {} per token.",
}


class DistillJob(AuditedJob):
    teacher: Endpoint = Field(description="The model to learn from.")
    distill: Distill = Distill()

    metrics: ClassVar = section("Closeness to the teacher", _METRICS)

    @staticmethod
    def verdict(report: Report) -> Iterator[str]:
        figures = figures_of(report)
        for name, sentence in _CLOSENESS.items():
            if figure := figures.get(name):
                yield sentence.format("{} ({} to {})".format(*figure.numbers()))
        if agreement := figures.get("teacher_agreement"):
            yield f"It gives the teacher's final answer in {agreement} of responses."
        if "teacher_kl" not in figures:
            kl = report.metrics.get("teacher_kl")
            cause = kl.reason if kl and kl.reason else "there are too few problems"
            yield f"Its KL to the teacher is unknown, as {cause}."
        if "accuracy" in figures:
            yield from on_answers(report, figures)
        yield from on_reasoning(report, figures)

    @model_validator(mode="after")
    def _refuse_what_a_server_cannot_tell(self) -> Self:
        if self.teacher.url and (keys := self.distill.changed("beta", "lmbda", "temperature")):
            raise ValueError(
                f"distill.{keys[0]} must be 1 with a served teacher, which gives only the sampled "
                "tokens' probabilities. Remove it, or remove teacher.url to load the teacher here."
            )
        return self
