"""The sections that a job has for its audit."""

from collections.abc import Collection, Sequence

from refine_core.audit.gates import Gate, check_gates
from refine_core.audit.metrics import catalog
from refine_core.audit.settings import Audit
from refine_core.audit.stats.voting import pass_sizes
from refine_core.config.job import Job
from refine_core.grading.grader import check_rules
from refine_core.judges.settings import JudgeSettings

READS = ("data.eval", "scorer", "audit", "judge")
"""The job keys that the audit stage depends on."""


class AuditedJob(Job):
    judge: JudgeSettings | None = None
    audit: Audit = Audit()

    def check_audit(
        self,
        earlier_stages: Sequence[str],
        own_metrics: Sequence[str] = (),
        shared: Collection[str] = catalog.AUDIT,
    ) -> None:
        """For a method's validator, which knows its stages and the metrics that it adds."""
        known = ["base", *earlier_stages]
        if unknown := [name for name in self.audit.baselines if name not in known]:
            raise ValueError(
                f"audit.baselines: {unknown[0]!r} is not an earlier model of this job. "
                f"Use one of: {', '.join(known)}."
            )
        check_rules(self.scorer, self.audit.rules)
        try:
            check_gates(self.audit.gates, [*shared, *own_metrics, *self.audit.metric_names])
        except ValueError as error:
            raise ValueError(f"audit.gates: {error}") from None

    def gates_in_vain(self) -> list[str]:
        """A warning, before hours of training, for each gate whose metric is not measured."""
        audit = self.audit
        lacking = {
            name: f"add `{probe}` to audit.probes"
            for probe, metrics in catalog.PROBES.items()
            for name in metrics
            if probe not in audit.probes
        }
        if not self.judge:
            lacking |= dict.fromkeys(catalog.COMMITMENT | catalog.SUPPORT, "add a `judge`")
        if not (self.judge and audit.baselines):
            lacking |= dict.fromkeys(catalog.READABILITY, "give a `judge` and audit.baselines")
        if audit.samples == 1:
            lacking |= dict.fromkeys(catalog.VOTING, "raise audit.samples")
        found = []
        for text in audit.gates:
            name, sizes = Gate.parse(text).metric, [1, *pass_sizes(audit.samples)]
            if name.startswith("pass@") and int(name.removeprefix("pass@")) not in sizes:
                lacking[name] = f"with these audit.samples, K is one of {sizes}"
            if name in lacking:
                found.append(
                    f"The gate {text} will fail, as {name} is not measured: {lacking[name]}."
                )
        return found
