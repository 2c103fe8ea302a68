"""The sections that a job has for its audit, and what its method adds to the audit."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, Self

from pydantic import model_validator

from refine_core.audit.gates import Gate, check_gates
from refine_core.audit.metrics import catalog
from refine_core.audit.report.schema import Report
from refine_core.audit.settings import Audit
from refine_core.audit.stats.voting import pass_sizes
from refine_core.config.job import Job
from refine_core.config.sections import section_in
from refine_core.config.tools import ToolUse
from refine_core.config.training import ConfidenceRequest, Online
from refine_core.grading.grader import check_rules
from refine_core.judges.settings import JudgeSettings

READS = ("data.eval", "scorer", "audit", "judge")
"""The job keys that the audit stage depends on."""


class AuditedJob(Job):
    """The base of a method's settings. Its class attributes say what the method's audit reports."""

    judge: JudgeSettings | None = None
    audit: Audit = Audit()

    metrics: ClassVar[catalog.Specs] = {}
    """The method's own."""
    shared_metrics: ClassVar[Collection[str]] = tuple(catalog.AUDIT)
    """The built-in ones that apply to it."""

    @staticmethod
    def verdict(report: Report) -> Iterable[str]:
        """The method's own sentences on a report. Without any, it gets the usual ones."""
        return ()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name in cls.metrics:
            if name in catalog.ALL or not name.removesuffix("@K").isidentifier():
                raise TypeError(f"the metric {name!r} is built in, or is not one word. Rename it.")

    @classmethod
    def describe(cls, report: Report) -> Report:
        return replace(report, definitions=dict(cls.metrics), verdict=[*cls.verdict(report)])

    @property
    def earlier_models(self) -> Sequence[str]:
        """The stages that audit.baselines may name."""
        return ()

    def compared(self, audited: Sequence[str], stages: Sequence[str]) -> list[tuple[str, str]]:
        """The pairs of audited models whose difference is reported. The last one is final.

        `stages` lead to it. Any other model is only a rival of the final one.
        """
        *earlier, final = audited
        chain = [name for name in ("base", *stages) if name in earlier]
        rivals = [(name, final) for name in earlier if name not in chain]
        return [*pairwise([*chain, final]), *rivals]

    @property
    def six_blocks(self) -> bool:
        """Whether its models write six-block traces, which a chat template must not alter."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _audit_with_the_tools_of_training(cls, values: Any) -> Any:
        """The audit takes each of these keys that it lacks from the last section that has it."""
        if not (isinstance(values, dict) and isinstance(audit := values.get("audit", {}), dict)):
            return values
        given: dict[str, Any] = {}
        for name, field in cls.model_fields.items():
            kind, own = section_in(field.annotation), values.get(name)
            if name != "audit" and kind and issubclass(kind, ToolUse) and isinstance(own, dict):
                given |= {key: own[key] for key in ToolUse.model_fields if key in own}
        is_valid = isinstance(ToolUse.attempt(given), ToolUse)  # Else that section says why.
        return values | {"audit": given | audit} if given and is_valid else values

    @model_validator(mode="before")
    @classmethod
    def _ask_for_a_confidence_as_training_does(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(audit := values.get("audit", {}), dict)):
            return values
        for name, field in cls.model_fields.items():
            if (kind := section_in(field.annotation)) and issubclass(kind, ConfidenceRequest):
                own = kind.attempt(values.get(name, {}))
                if isinstance(own, ConfidenceRequest) and own.ask_confidence:
                    return values | {"audit": {"ask_confidence": True} | audit}
        return values

    @model_validator(mode="after")
    def _require_the_prompts_of_training(self) -> Self:
        for name, own in self:
            is_bound = isinstance(own, ConfidenceRequest) and own.binds_audit
            if is_bound and own.ask_confidence != self.audit.ask_confidence:
                raise ValueError(
                    f"audit.ask_confidence differs from {name}.ask_confidence, so the audit would "
                    f"not test the prompts of training. Set only {name}.ask_confidence."
                )
        return self

    @model_validator(mode="after")
    def _check_audit(self) -> Self:
        known, users = ["base", *self.earlier_models], self.audit.metric_names
        if unknown := [name for name in self.audit.baselines if name not in known]:
            raise ValueError(
                f"audit.baselines: {unknown[0]!r} is not an earlier model of this job. "
                f"Use one of: {', '.join(known)}."
            )
        check_rules(self.scorer, self.audit.rules)
        self.audit.check_probes(self.scorer)
        if taken := [name for name in users if name in self.metrics]:
            raise ValueError(
                f"audit.metrics: {taken[0]} is a built-in metric. Give the function another name."
            )
        specs = {name: catalog.ALL[name] for name in self.shared_metrics} | dict(self.metrics)
        # Those on an RL stage's figures are checked with the stages, which name the rewards.
        gates = [text for text in self.audit.gates if "." not in Gate.parse(text).metric]
        try:
            check_gates(gates, specs | dict.fromkeys(users, catalog.USERS))
        except ValueError as error:
            raise ValueError(f"audit.gates: {error}") from None
        return self

    def unmeasured(self) -> dict[str, str]:
        """By the metrics that these settings leave out, how to get each."""
        audit = self.audit
        lacking = {
            name: f"add `{probe}` to audit.probes"
            for probe, metrics in catalog.PROBES.items()
            for name in metrics
            if probe not in audit.probes
        }
        if not audit.has_tools:
            lacking |= dict.fromkeys(catalog.TOOLS, "give audit.tools or audit.environment")
        if audit.max_calibration == 0:
            lacking |= dict.fromkeys(catalog.CALIBRATED, "raise audit.max_calibration")
        if not self.judge:
            lacking |= dict.fromkeys(catalog.COMMITMENT, "add a `judge`")
        if not (self.judge and audit.baselines):
            lacking |= dict.fromkeys(catalog.READABILITY, "give a `judge` and audit.baselines")
        of_rl = [*catalog.HACKING, *(name for name in self.gated if "." in name)]
        if not any(isinstance(section, Online) for _, section in self):
            lacking |= dict.fromkeys(of_rl, "it needs a stage of reinforcement learning")
        elif not audit.hacking:
            lacking |= dict.fromkeys(of_rl, "turn audit.hacking on")
        if audit.samples == 1:
            lacking |= dict.fromkeys(catalog.VOTING, "raise audit.samples")
        sizes = [1, *pass_sizes(audit.samples)]
        for name in self.gated:
            if name.startswith("pass@") and int(name.removeprefix("pass@")) not in sizes:
                lacking[name] = f"with these audit.samples, K is one of {sizes}"
        return lacking

    @property
    def gated(self) -> list[str]:
        """The metric of each gate."""
        return [Gate.parse(text).metric for text in self.audit.gates]

    def gates_in_vain(self) -> list[str]:
        """A warning, before hours of training, for each gate whose metric is not measured."""
        lacking = self.unmeasured()
        return [
            f"The gate {text} will fail, as {name} is not measured: {lacking[name]}."
            for text, name in zip(self.audit.gates, self.gated, strict=True)
            if name in lacking
        ]
