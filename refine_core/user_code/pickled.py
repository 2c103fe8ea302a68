"""The file of a job's functions from Python: a line of JSON about them, and then one pickle.

They are pickled together, so that what they share, such as two tools' object, stays shared.
"""

import json
import pickle
import platform
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from typing import Any, NamedTuple

from refine_core.errors import InputError, RefineError
from refine_core.storage.from_python import pickled_function
from refine_core.storage.mirror import local_path

FORMAT_VERSION = 1
LINES: dict[str, str] = {}
"""The source of the loaded functions, by `FILE:LINE`. A notebook's cell is in no file."""
_AGAIN = "Give the job from Python again, which stores its functions anew."


class Loaded(NamedTuple):
    function: Any
    modules: Sequence[str]
    """Those that it imports."""


def file_of(pickled: bytes, lines: Mapping[str, str]) -> bytes:
    """`pickled` holds a `Loaded` as a plain tuple for each `DIGEST:NAME`."""
    _load_file.cache_clear()
    about = {
        "format_version": FORMAT_VERSION,
        "python": platform.python_version(),
        "bytecode": MAGIC_NUMBER.hex(),
        "path": [str(Path(entry).absolute()) for entry in sys.path if _is_users(entry)],
        "lines": lines,
    }
    return json.dumps(about).encode() + b"\n" + pickled


def _is_users(entry: str) -> bool:
    """Another machine must not get this installation's packages."""
    roots = (sys.prefix, sys.base_prefix)
    is_python = any(Path(entry).is_relative_to(Path(root, sys.platlibdir)) for root in roots)
    return not is_python and Path(entry).name not in ("site-packages", "dist-packages")


def load(spec: str) -> Loaded:
    """This runs the user's code, as any unpickling may."""
    found = pickled_function(spec)
    assert found
    if (loaded := _load_file(found["location"]).get(found["entry"])) is None:
        raise InputError(f"{found['location']} has no function {found['entry']}. {_AGAIN}")
    return Loaded(*loaded)


@cache
def _load_file(location: str) -> dict[str, Any]:
    try:
        with local_path(location).open("rb") as file:
            about = json.loads(file.readline())
            if about["format_version"] > FORMAT_VERSION:
                raise InputError(f"{location} was written by a newer Refine. Upgrade to open it.")
            if about["bytecode"] != MAGIC_NUMBER.hex():  # It could crash the interpreter.
                raise InputError(
                    f"The functions in {location} are of Python {about['python']}, and this is "
                    f"{platform.python_version()}. Use that version to go on with this run."
                )
            sys.path += [x for x in (*about["path"], str(Path.cwd())) if x not in sys.path]
            LINES.update(about["lines"])
            return dict(pickle.load(file))
    except RefineError:
        raise
    except (Exception, SystemExit) as error:
        fix = "Install it, or copy it here." if isinstance(error, ImportError) else _AGAIN
        raise InputError(
            f"Cannot load the functions in {location}: {type(error).__name__}: {error}. {fix}"
        ) from None
