"""What a job may build on of the run that is already at its output."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from refine_core.config.job import Job
from refine_core.errors import InputError
from refine_core.methods.registry import stages_of
from refine_core.models.adapters import Adapter
from refine_core.runs import record
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.runs.redo import Redo
from refine_core.runs.results import local_work
from refine_core.stages.base import Stage, is_own_audit
from refine_core.storage.journal import JOURNALS
from refine_core.storage.store import Store
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.store import FOLDER

logger = logging.getLogger(__name__)


def kept_stages(
    job: Job, inputs: Mapping[str, str], workspace: Workspace, redo: Redo | None = None
) -> dict[str, StageRecord]:
    """Return the stored stages that the job can build on, or raise if it would spoil one."""
    stages, store = stages_of(job), workspace.store
    if store.read(record.FILE) is None:
        for stage in stages:
            if store.list(stage.name):
                raise InputError(
                    f"{store.uri()} is not a run, but already holds {stage.name!r}. "
                    "Pick another output."
                )
        return {}
    stored = RunRecord.read(workspace)
    chain = (name for name in stored.stages if not is_own_audit(name))
    replaceable, kept = _stages_from(job, redo), dict[str, StageRecord]()
    for stage in stages:
        is_aside = is_own_audit(stage.name)
        name = stage.name if is_aside else next(chain, "")
        if name in stored.stages and _holds_work(workspace, name, stored.stages[name]):
            changes = stored.changes(job, inputs, stage)
            if name != stage.name:
                changes = [change for change in changes if change.startswith("method ")]
                changes.append(f"the job now has the stage {stage.name} in its place")
            elif stage is stages[-1]:
                changes += _other_audits(stages, stored, kept)
            is_spoilt = changes or _is_gone(store, name, stored.stages[name])
            # One --redo names one stage, and a change may spoil the audits of several.
            if not (is_spoilt and (stage.name in replaceable or (redo and is_aside))):
                _refuse(changes, name, stage.name, store)
                kept[name] = stored.stages[name]
        if not (stage.name in kept or is_aside):
            break
    if redo and redo.starts_over(workspace, stored, [n for n in replaceable if n in kept]):
        return {name: stage for name, stage in kept.items() if name not in replaceable}
    if kept and not redo:
        _refuse_replaced_eval(job, inputs, stored, stages[-1].name)
    return kept


def _refuse(changes: Sequence[str], stored: str, stage: str, store: Store) -> None:
    if changes:
        raise InputError(
            f"The stage {stored} in {store.uri()} was run with other settings or inputs:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"Pick another output, or give --redo {stage} to replace that stage and "
            + ("the last audit." if is_own_audit(stage) else "those after it.")
        )


def _other_audits(
    stages: Sequence[Stage[Any]], stored: RunRecord, kept: Mapping[str, StageRecord]
) -> list[str]:
    """The last report quotes the audits of a pipeline's entries."""
    names = dict.fromkeys([*stored.stages, *(stage.name for stage in stages)])
    changed = (name for name in names if is_own_audit(name) and name not in kept)
    return [f"{name} is added, removed or replaced" for name in changed]


def _stages_from(job: Job, redo: Redo | None) -> list[str]:
    names = [stage.name for stage in stages_of(job)]
    if redo and redo.stage and is_own_audit(redo.stage):
        return [redo.stage, names[-1]]
    return names[names.index(redo.stage) :] if redo and redo.stage else []


def _refuse_replaced_eval(
    job: Job, inputs: Mapping[str, str], stored: RunRecord, audit: str
) -> None:
    """To name other data in the job is a choice. New content under the old name may be none."""
    is_replaced = inputs.get("data.eval") != stored.inputs.get("data.eval")
    if is_replaced and job.data == stored.stored_job().data:
        raise InputError(
            "The content of data.eval has changed since this run recorded it. Restore the file, "
            f"or give --redo {audit} to audit the new content. Either keeps the training."
        )


def _is_gone(store: Store, name: str, stage: StageRecord) -> bool:
    return stage.state == "done" and not store.list(name)


def _holds_work(workspace: Workspace, name: str, stage: StageRecord) -> bool:
    """A stage that ended before it saved anything has nothing that a change could spoil.

    Files under a pending stage are what a killed `--redo` had yet to delete.
    """
    if stage.state in ("done", "pending"):
        return stage.state == "done"
    is_stored = any(workspace.store.list(f"{name}/{part}") for part in (FOLDER, JOURNALS))
    return is_stored or bool(local_work(workspace, name, stage.token))


def open_run(
    job: Job, inputs: dict[str, str], workspace: Workspace, redo: Redo | None, only: str | None
) -> RunRecord:
    """Write run.json for the job, and delete the stages that it cannot build on."""
    kept, store = kept_stages(job, inputs, workspace, redo), workspace.store
    names = [stage.name for stage in stages_of(job)]
    states = {name: kept.get(name, StageRecord()) for name in names}
    for name in names[: names.index(only)] if only else []:
        if states[name].state != "done":
            raise InputError(f"The stage {only} needs {name} first. Run that, or omit --stage.")
    for name, state in kept.items():
        if _is_gone(store, name, state):
            raise InputError(f"{store.uri(name)} is gone. Restore it, or give --redo {name}.")
    stored = RunRecord.read(workspace) if store.read(record.FILE) is not None else None
    before, redone = (stored.stages, stored.redone) if stored else ({}, [])
    new_requests = [redo.request] if redo and redo.request not in redone else []
    sound = (name for name in before | states if all(map(str.isidentifier, name.split("."))))
    stale = [name for name in sound if name not in kept]
    opened = next((name for name in names if name not in kept), "")
    has_started = opened in before and before[opened].state != "pending"
    if has_started and not new_requests and not _holds_work(workspace, opened, before[opened]):
        # It starts over, as it holds no work, but its failed starts still count.
        history = before[opened].model_dump(exclude={"token", "seconds", "summary"})
        states[opened] = StageRecord(**history)
    run = RunRecord.new(job, inputs, states)
    run.redone = redone + new_requests
    deletes = any(store.list(name) for name in stale)
    for text in _read_by(run.job) if deletes else ():
        for name in stale:
            if _is_within(text, store.uri(name)):
                raise InputError(
                    f"Redoing the stage {name} would delete {text}, which this job reads. "
                    "Pick another output, or copy it out of the run."
                )
    # In this order, a crash leaves files that no started stage owns, and the next run clears them.
    run.write(workspace)
    for name in stale:
        store.delete(name)
    if redo and (spared := [name for name in _stages_from(job, redo) if name in kept]):
        logger.warning(
            f"--redo {redo.request} keeps {', '.join(spared)}, which these same settings made. "
            f"To start over all the same, give --redo {redo.stage}:LABEL with a new label."
        )
    return run


def _is_within(text: str, place: str) -> bool:
    if os.path.exists(path := os.path.expanduser(text)):  # noqa: PTH110, PTH111
        return Path(place).resolve() in Path(path).resolve().parents
    return "://" in place and text.startswith(f"{place}/")


def _read_by(value: Any, is_model: bool = False) -> Iterator[str]:
    """Every text in a job, each of which may be a path, and what its adapters lie on."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _read_by(item, key in ("model", "adapter"))
    elif isinstance(value, list):
        for item in value:
            yield from _read_by(item, is_model)
    elif isinstance(value, str):
        yield value
        with suppress(InputError, OSError):  # A served model's name may be any text.
            if is_model and (adapter := Adapter.find(value)):
                yield adapter.base
                yield from (each.base for each in adapter.down_to_base(Adapter.find))
