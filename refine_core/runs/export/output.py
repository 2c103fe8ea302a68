"""An export's place. It replaces nothing, and it gets all of its files or none."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from refine_core.config.environment import scratch
from refine_core.errors import InputError, RefineError
from refine_core.runs import record
from refine_core.storage.files import new_folder
from refine_core.storage.hub import ADAPTER_CONFIG
from refine_core.storage.store import Store, files_in
from refine_core.storage.workspace import Workspace
from refine_core.telemetry.progress import Progress

_UNFINISHED = ".unfinished-export.json"
"""Lists the files of a copy that is under way, which the next one may delete after a kill."""
_LAST = ("config.json", ADAPTER_CONFIG)
"""Nothing loads without them."""


@contextmanager
def new_export(location: str, run: Workspace) -> Iterator[Path]:
    """Yield a folder whose files reach `location` once the block ends well."""
    if not location.strip():
        raise InputError("--output is empty. Give a new folder, or s3://BUCKET/PATH.")
    target = Workspace.for_output(location)
    _refuse_runs(target, run)
    _leftovers(target)
    target.check_writable()
    if not target.is_remote and not target.folder.exists():
        with new_folder(target.folder) as draft:
            yield draft
            if target.folder.exists():
                raise _taken(target)
        return
    # A bucket cannot rename, and a folder that is there may be a mount or the user's working one.
    scratch().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="export-", dir=scratch()) as folder:
        yield Path(folder)
        for key in _leftovers(target):
            target.store.delete(key)
        _copy(Path(folder), target.store)


def _refuse_runs(target: Workspace, run: Workspace) -> None:
    if target.is_remote:
        is_within = f"{target.store.uri()}/".startswith(f"{run.store.uri()}/")
    else:
        folder, own = target.folder.resolve(), run.folder.resolve()
        is_within = folder.is_relative_to(own) or any(map(_is_run, (folder, *folder.parents)))
    if is_within:
        raise InputError(f"{target.store.uri()} is within a run. Pick another --output.")


def _is_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return {"format_version", "stages"} <= {*json.loads((folder / record.FILE).read_bytes())}
    return False


def _leftovers(target: Workspace) -> list[str]:
    """The files of an export that was killed there. Raise if there are any others."""
    found, own = [*target.store.list("")], {_UNFINISHED}
    with suppress(ValueError, TypeError):
        own |= {*json.loads(target.store.read(_UNFINISHED) or "[]")}
    if not own.issuperset(found):
        raise _taken(target)
    return sorted(found, key=_UNFINISHED.__eq__)


def _taken(target: Workspace) -> InputError:
    return InputError(
        f"{target.store.uri()} already holds files, and an export replaces none. "
        "Move them, or pick another --output."
    )


def _copy(folder: Path, store: Store) -> None:
    paths = {path.relative_to(folder).as_posix(): path for path in files_in(folder)}
    store.write(_UNFINISHED, json.dumps([*paths]).encode())
    try:
        with Progress("files", len(paths)) as progress:
            for key in sorted(paths, key=_LAST.__contains__):
                store.upload(paths[key], key)
                progress.advance()
    except BaseException:
        with suppress(RefineError, OSError):
            for key in (*_LAST, *paths, _UNFINISHED):
                store.delete(key)
        raise
    store.delete(_UNFINISHED)
