"""The stage runner: a parent without torch, which owns signals and run.json."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from refine_core.config import Job
from refine_core.errors import InputError, RefineError, StoppedError, suggest
from refine_core.methods.registry import METHODS
from refine_core.runs import record
from refine_core.runs.launcher import run_worker
from refine_core.runs.preflight import check_inputs, run_folder
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.stages import Stage
from refine_core.storage.files import locked, remove
from refine_core.telemetry.progress import duration, say


def run_job(job: Job, *, stage: str | None = None, redo: str | None = None) -> Path:
    """Run the job's stages or resume them, and return the run's folder.

    `stage` runs only that one. `redo` first deletes that stage and those after it.
    """
    stages = METHODS[job.method].stages(job)
    names = [each.name for each in stages]
    for name in (stage, redo):
        if name is not None and name not in names:
            raise InputError(f"This job has no stage {name!r}. {suggest(name, names)}")
    folder, inputs = run_folder(job), check_inputs(job).hashes
    with locked(folder) as lock:
        run = _open_run(job, inputs, stages, folder, redo, stage)
        for number, name in enumerate(names, start=1):
            if stage in (None, name):
                done = run.stages[name].state == "done"
                say(f"[{number}/{len(names)}] {name}{': already done' if done else ''}")
                if not done:
                    _run_stage(run, name, folder, lock)
    return folder


def kept_stages(
    job: Job, inputs: Mapping[str, str], folder: Path, redo: str | None = None
) -> dict[str, StageRecord]:
    """Return the stored stages that the job can build on, or raise if it would spoil one."""
    stages = METHODS[job.method].stages(job)
    if not (folder / record.FILE).exists():
        if taken := [stage.name for stage in stages if (folder / stage.name).exists()]:
            raise InputError(
                f"{folder} is not a run, but already holds {taken[0]!r}. Pick another output."
            )
        return {}
    stored = RunRecord.read(folder)
    stored_names, kept = list(stored.stages), {}
    for position, stage in enumerate(stages):
        if stage.name == redo:
            break
        name = stored_names[position] if position < len(stored_names) else None
        if name is None or not _holds_work(stored.stages[name], folder / name):
            break
        changes = stored.changes(job, inputs, stage)
        if name != stage.name:
            changes.append(f"the job now has the stage {stage.name} in its place")
        if changes:
            raise InputError(
                f"The stage {name} in {folder} was run with other settings or inputs:\n"
                + "".join(f"  {change}\n" for change in changes)
                + f"Pick another output, or give --redo {stage.name} to replace that stage "
                "and those after it."
            )
        kept[name] = stored.stages[name]
    return kept


def _holds_work(stage: StageRecord, folder: Path) -> bool:
    """A stage that ended before its first checkpoint has nothing that a change could spoil."""
    return stage.state == "done" or any(folder.glob("checkpoints/step-*"))


def _open_run(
    job: Job,
    inputs: dict[str, str],
    stages: Sequence[Stage[Any]],
    folder: Path,
    redo: str | None,
    only: str | None,
) -> RunRecord:
    kept = kept_stages(job, inputs, folder, redo)
    states = {stage.name: kept.get(stage.name, StageRecord()) for stage in stages}
    names = list(states)
    for name in names[: names.index(only)] if only else []:
        if states[name].state != "done":
            raise InputError(f"The stage {only} needs {name} first. Run that, or omit --stage.")
    for name, state in kept.items():
        if state.state == "done" and not (folder / name).is_dir():
            raise InputError(f"{folder / name} is gone. Restore it, or give --redo {name}.")
    exists = (folder / record.FILE).exists()
    stale = [name for name in RunRecord.read(folder).stages if name not in kept] if exists else []
    run = RunRecord.new(job, inputs, states)
    for path in filter(os.path.exists, _texts(run.job)):
        for name in stale:
            if (folder / name).resolve() in Path(path).resolve().parents:
                raise InputError(
                    f"Redoing the stage {name} would delete {path}, which this job reads. "
                    "Pick another output, or copy it out of the run."
                )
    # In this order, a crash leaves files that no finished stage owns, and the next run clears them.
    run.write(folder)
    for name in filter(str.isidentifier, stale):
        remove(folder / name)
    return run


def _texts(value: Any) -> list[str]:
    """Every text in a job, each of which may be a path."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [os.path.expanduser(value)] if isinstance(value, str) else []  # noqa: PTH111


def _run_stage(run: RunRecord, name: str, folder: Path, lock: int) -> None:
    state, started = run.stages[name], time.monotonic()
    state.state, state.error = "running", None
    run.write(folder)
    try:
        state.summary = run_worker(folder, name, lock)
        state.state = "done"
    except (StoppedError, KeyboardInterrupt):
        state.state = "stopped"
        raise
    except RefineError as error:
        state.state, state.error = "failed", str(error)
        raise
    finally:
        state.seconds = round(state.seconds + time.monotonic() - started, 1)
        run.write(folder)
    say(f"{name}: done in {duration(state.seconds)}")
