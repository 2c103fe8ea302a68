"""The installed methods, from the entry point group `refine.methods`. Each loads on first use."""

import tomllib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics import catalog
from refine_core.audit.report.schema import Report
from refine_core.config.job import Job
from refine_core.config.training import Training
from refine_core.errors import InputError, excerpt, suggest
from refine_core.methods.base import Composite, Method
from refine_core.methods.base import Part as Part
from refine_core.methods.base import options_of as options_of
from refine_core.methods.base import put_question as put_question
from refine_core.stages.base import Stage

GROUP, _OURS = "refine.methods", "refine-core"
PIPELINE = "pipeline"
"""The method of a job that has `stages`."""
_ROOT = Path(__file__).parents[2]


@cache
def _entries() -> list[EntryPoint]:
    """Ours come first. A checkout's own file counts: its installed copy outlives a `git pull`."""
    found, path = [*entry_points(group=GROUP)], _ROOT / "pyproject.toml"
    project = tomllib.loads(path.read_text("utf-8")).get("project", {}) if path.is_file() else {}
    if project.get("name") == _OURS:
        found = [entry for entry in found if _package(entry) != _OURS]
        listed = project["entry-points"][GROUP].items()
        found += [EntryPoint(name=name, value=value, group=GROUP) for name, value in listed]
    if _OURS not in map(_package, found):
        raise InputError(
            "Refine's list of its methods is not installed. Reinstall it: "
            f"pip install --no-deps --force-reinstall {_OURS}"
        )
    return sorted(found, key=lambda entry: (_package(entry) != _OURS, entry.name))


def _package(entry: EntryPoint) -> str:
    return entry.dist.name.replace("_", "-") if entry.dist else _OURS


def method_names() -> list[str]:
    return [*dict.fromkeys(entry.name for entry in _entries())]


def load_method(name: object) -> Method[Any]:
    """No other method's package is imported, so a broken one fails only its own jobs."""
    entries = [entry for entry in _entries() if entry.name == name]
    if not entries:
        raise InputError(
            f"there is no method {excerpt(name)}. {suggest(str(name).lower(), method_names())} "
            "If another package has it, install that here."
        )
    if entries[1:]:
        packages = " and ".join(map(_package, entries))
        raise InputError(f"the packages {packages} each have a method {name!r}. Uninstall one.")
    return _load(entries[0])


def _load(entry: EntryPoint) -> Method[Any]:
    try:
        method = entry.load()
        if not (isinstance(method, Method) and issubclass(method.job, AuditedJob)):
            raise TypeError(f"{entry.value} is not a refine_core.Method of an AuditedJob")
    except (Exception, SystemExit) as error:
        raise InputError(
            f"the method {entry.name!r} of the package {_package(entry)} does not load: "
            f"{type(error).__name__}: {str(error).rstrip('.')}. Repair or reinstall that package."
        ) from None
    return method


def own_methods() -> dict[str, Method[Any]]:
    """Those that ship with Refine."""
    return {entry.name: _load(entry) for entry in _entries() if _package(entry) == _OURS}


def all_methods(on_fault: Callable[[str], object]) -> dict[str, Method[Any]]:
    """Those that load. `on_fault` hears why each other one does not."""
    found = {}
    for name in method_names():
        try:
            found[name] = load_method(name)
        except InputError as error:
            on_fault(str(error))
    return found


def stages_of(job: Job) -> list[Stage[Any]]:
    stages = [*(method := load_method(job.method)).stages(job)]
    if isinstance(method, Composite):  # Its parts come through here.
        return stages
    names = [stage.name for stage in stages]
    is_sound = len({*names} - {"base"}) == len(names) and all(map(str.isidentifier, names))
    if not is_sound or names[-1:] != ["audit"]:
        raise InputError(
            f"`method: {job.method}` lists the stages {names}. Each needs a one-word name of its "
            "own other than `base`, and the last must be `audit`."
        )
    for stage in stages:
        # Else a run would resume though the stage's settings had changed.
        if stage.settings and stage.settings != getattr(job, stage.name, None):
            raise InputError(
                f"`method: {job.method}` must name its stage {stage.name} after the job's section "
                "that holds its settings."
            )
    return stages


def model_stage(job: Job) -> str:
    """The stage that makes the job's final model."""
    if isinstance(method := load_method(job.method), Composite):
        return method.final_stage(job)
    names = [stage.name for stage in stages_of(job)]
    return method.model_stage if method.model_stage in names else names[max(0, len(names) - 2)]


def main_section(method: Method[Any]) -> str | None:
    """The key of the settings with which it trains its final model."""
    fields = method.job.model_fields.items()
    kinds = ((key, field.annotation) for key, field in fields if isinstance(field.annotation, type))
    keys = [key for key, kind in kinds if issubclass(kind, Training)]
    return method.model_stage if method.model_stage in keys else next(reversed(keys), None)


def parts_of(job: Job) -> Sequence[Part]:
    if isinstance(method := load_method(job.method), Composite):
        return method.parts(job)
    return [Part(job, {stage.name: stage for stage in stages_of(job)})]


def job_class(values: dict[str, Any]) -> type[Job]:
    method = load_method(values["method"])
    return method.job_class(values) if isinstance(method, Composite) else method.job


def schema_class(method: Method[Any]) -> type[Job]:
    return method.schema_class() if isinstance(method, Composite) else method.job


def method_with(metrics: Iterable[str], only_own: bool = False) -> type[AuditedJob]:
    """The job class that defines most of these metrics, for a file that names no method."""
    wanted = {*map(catalog.listed_as, metrics)} - catalog.ALL.keys()
    jobs: list[type[AuditedJob]] = [AuditedJob]
    jobs += [method.job for method in own_methods().values()] if wanted else []
    if not only_own and not any(wanted <= job.metrics.keys() for job in jobs):
        jobs += [method.job for method in all_methods(lambda _: None).values()]
    jobs.sort(key=lambda job: "stages" in job.model_fields)  # A pipeline has many methods' metrics.
    return max(jobs, key=lambda job: len(wanted & job.metrics.keys()))


def migrate_report(report: Report) -> Report:
    """A report of 0.1.0 defines no metrics, but only our own methods can have written it."""
    return method_with(report.metrics, only_own=True).describe(report)
