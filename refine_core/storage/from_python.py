"""Where a run keeps the rows and the functions that a Python program gave it."""

import re
from collections.abc import Callable
from typing import Any

from refine_core.storage.store import Store

FOLDER = "from-python"
"""No stage can have this name."""
_ROWS = re.compile(rf"(?:.*/)?(?P<file>{FOLDER}/(?P<key>[\w.]+)-[0-9a-f]{{16}}\.jsonl)", re.DOTALL)
_FUNCTION = re.compile(
    rf"(?P<location>(?:.*/)?(?P<file>{FOLDER}/[0-9a-f]{{16}}\.functions))"
    r"/(?P<entry>(?P<digest>[0-9a-f]{16}):[^:/]+)",
    re.DOTALL,
)


def rows_file(key: str, digest: str) -> str:
    return f"{FOLDER}/{re.sub(r'[^a-zA-Z0-9_.]', '_', key)[:100]}-{digest[:16]}.jsonl"


def functions_file(digest: str) -> str:
    return f"{FOLDER}/{digest[:16]}.functions"


def key_of_rows(location: str) -> str | None:
    """The job's key that had these rows, if they came from Python."""
    return found["key"] if (found := _ROWS.fullmatch(location)) else None


def pickled_function(spec: str) -> re.Match[str] | None:
    """Such a spec is `FILE/DIGEST:NAME`. Runs compare only the part after the last slash."""
    return _FUNCTION.fullmatch(spec)


def placed(job: Any, store: Store) -> Any:
    """A job's values, with the store's own copy of each such file, since a run may have moved."""

    def place(text: str) -> str:
        found = _ROWS.fullmatch(text) or _FUNCTION.fullmatch(text)
        own = store.uri(text[found.start("file") :]) if found else text
        return own if found and own != text and store.list(found["file"]) else text

    return with_texts(job, place)


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value
