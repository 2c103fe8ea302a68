"""A stage's results, on their way from this machine to the store."""

import json
from contextlib import suppress
from pathlib import Path

from refine_core.context import Summary
from refine_core.runs.record import RunRecord
from refine_core.storage.files import remove, write_json
from refine_core.storage.journal import JOURNALS
from refine_core.storage.store import files_in
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.store import DRAFTS, FOLDER, CheckpointStore

_FINISHED = ".finished.json"


def publish(workspace: Workspace, stage: str, summary: Summary) -> None:
    """Upload what the stage wrote. If that fails, the next run on this machine only uploads.

    Then its older checkpoints go. The stage is not done before that, so a kill leaves none behind.
    """
    if workspace.is_remote:
        folder, paths = workspace.folder / stage, _results(workspace.folder / stage)
        write_json(folder / _FINISHED, {"summary": summary, "files": [*map(str, paths)]})
        workspace.check_owner()
        workspace.push(paths)
    CheckpointStore(workspace, stage).prune(RunRecord.read(workspace).job["checkpoint"]["keep"])


def unpublished(workspace: Workspace, stage: str) -> Summary | None:
    """The summary of a stage that has finished on this machine."""
    folder = workspace.folder / stage
    with suppress(FileNotFoundError):
        finished = json.loads((folder / _FINISHED).read_bytes())
        if finished["files"] == [*map(str, _results(folder))]:
            return dict(finished["summary"])
    return None


def local_work(workspace: Workspace, stage: str, token: str) -> list[str]:
    """Describe what this machine holds of an open stage whose store is elsewhere."""
    if not workspace.is_remote or not workspace.has_files_of(stage, token):
        return []
    checkpoints = CheckpointStore(workspace, stage)
    steps = filter(checkpoints.local_receipts, checkpoints.local_steps())
    found = [f"the checkpoint {checkpoints.path(step)}" for step in steps][:1]
    if unpublished(workspace, stage) is not None:
        found.append(f"the finished stage {workspace.folder / stage}")
    return found


def tidy(workspace: Workspace, stage: str) -> None:
    """Delete this machine's working files of a stage that is done."""
    CheckpointStore(workspace, stage).drop_copies()
    for name in (_FINISHED, DRAFTS):
        remove(workspace.folder / stage / name)


def _results(folder: Path) -> list[Path]:
    parts = (p for p in sorted(folder.iterdir()) if p.name not in (FOLDER, JOURNALS))
    return [path for part in parts if not part.name.startswith(".") for path in files_in(part)]
