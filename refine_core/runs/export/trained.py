"""What a run knows of one stage's model: where it comes from, and what its audits found."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from refine_core.audit.report import schema
from refine_core.audit.report.schema import Report
from refine_core.errors import InputError, suggest
from refine_core.methods.registry import migrate_report, model_stage, parts_of
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace
from refine_core.training.origin import MODEL, Origin

AUDIT = "audit"


@dataclass(frozen=True)
class Tested:
    """An audit of the model."""

    stage: str
    report: Report
    is_baseline: bool
    """Whether it was there only for comparison, and so had no gates."""


@dataclass(frozen=True)
class Trained:
    workspace: Workspace
    run: RunRecord
    stage: str

    @classmethod
    def find(cls, location: str, stage: str | None) -> Self:
        """By default, the stage is the one that makes the job's final model."""
        run = RunRecord.read(workspace := Workspace.at(location))
        found = cls(workspace, run, stage or model_stage(run.stored_job()))
        if (name := found.stage) not in run.stages:
            raise InputError(f"{location} has no stage {name!r}. {suggest(name, run.stages)}")
        others = [each for each in run.stages if found.has_model(each)]
        instead = f"give --stage with one of: {', '.join(others)}."
        if run.stages[name].state != "done":
            raise InputError(
                f"{location} has not finished its stage {name}. Run its job again"
                + (f", or {instead}" if others else ".")
            )
        if name not in others:
            raise InputError(
                f"The stage {name} of {location} has no model. "
                + (f"Instead, {instead}" if others else "No stage of this run has one.")
            )
        return found

    def has_model(self, stage: str) -> bool:
        is_done = self.run.stages[stage].state == "done"
        return is_done and bool(self.workspace.store.list(f"{stage}/{MODEL}/config.json"))

    def entry(self, stage: str) -> dict[str, Any]:
        """The job, or in a pipeline the entry that the stage belongs to."""
        entries = {each["name"]: each for each in self.run.job.get("stages") or ()}
        return dict(entries.get(stage.partition(".")[0], self.run.job))

    @cached_property
    def lineage(self) -> dict[str, Origin]:
        """The stages that lead to the model, the first one first.

        For a stage of 0.1.0, which does not say, all before it are taken to.
        """
        found: dict[str, Origin] = {}
        name: str | None = self.stage
        while name and name in self.run.stages and name not in found:
            found[name] = Origin.read(self.workspace.store, name) or self._likely_origin(name)
            name = found[name].stage
        return dict(reversed(found.items()))

    @cached_property
    def is_lineage_known(self) -> bool:
        first = next(filter(self.has_model, self.run.stages))
        return all(n == first or Origin.read(self.workspace.store, n) for n in self.lineage)

    def _likely_origin(self, stage: str) -> Origin:
        job, names = self.run.job, [*self.run.stages]
        own = job.get(stage) or {}
        earlier = [*filter(self.has_model, names[: names.index(stage)])]
        if (given := own.get("model")) in earlier or (earlier and not given):
            return Origin(stage=given or earlier[-1], lora=own.get("lora"))
        is_hashed = (f"{stage}.model" if given else "model") in self.run.inputs
        model = given or job["model"]
        return Origin(model=model, is_on_hub=not (is_hashed or ":" in model), lora=own.get("lora"))

    @cached_property
    def audits(self) -> dict[str, Report | None]:
        """Each audit of the run by its stage, with its report if it has finished."""
        names = [name for name in self.run.stages if name.rpartition(".")[2] == AUDIT]
        return {n: self._report(n) if self.run.stages[n].state == "done" else None for n in names}

    @property
    def own_audits(self) -> list[str]:
        """Those that may test this model: its entry's, and the job's."""
        own = (f"{self.stage.partition('.')[0]}.{AUDIT}", AUDIT)
        return [name for name in own if name in self.audits]

    @cached_property
    def tests(self) -> list[Tested]:
        """The finished audits of this very model. Those that can have gates come first."""
        found = []
        for audit in self.own_audits:
            if not (report := self.audits[audit]):
                continue
            name = self.stage if audit == AUDIT else self._name_in_entry()
            if report.subject.endswith(f"({name} model)"):
                found.append(Tested(audit, report, False))
            elif self.workspace.store.list(f"{audit}/{name}/{schema.FILE}"):
                found.append(Tested(audit, self._report(f"{audit}/{name}"), True))
        return sorted(found, key=lambda tested: (tested.is_baseline, tested.stage != AUDIT))

    def _name_in_entry(self) -> str:
        """An entry's own audit knows the stage by the name that its method gave it."""
        parts = parts_of(self.run.stored_job())
        return next(part.stages[self.stage].name for part in parts if self.stage in part.stages)

    def _report(self, folder: str) -> Report:
        return Report.read(self.workspace.pull(f"{folder}/{schema.FILE}").parent, migrate_report)
