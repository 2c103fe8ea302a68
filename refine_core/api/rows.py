"""Rows in memory as JSON lines. A value is kept as it is, or else refused."""

import datetime
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from refine_core.config import limits
from refine_core.errors import InputError, excerpt
from refine_core.storage.files import encode, json_line

_TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
_FIXES: dict[Any, str] = {
    _TIMES: "Write it as text, as `isoformat()` does",
    (bytes, bytearray): "Decode it to text",
    (set, frozenset): "Make it a list, as `sorted()` does",
    Decimal: "Make it text, or a float",
    object: "Make it text, a number, a list or a dict",
}


def is_a(value: Any, module: str, *names: str) -> bool:
    """Without importing the library: whoever has such a value has done that."""
    library = sys.modules.get(module)
    return bool(library) and isinstance(value, tuple(getattr(library, name) for name in names))


def is_table(value: Any) -> bool:
    kinds = {"datasets": "Dataset", "pandas": "DataFrame", "pyarrow": "Table"}
    return any(is_a(value, module, name) for module, name in kinds.items())


def jsonl_of(given: Any, key: str) -> bytes:
    """`given` is a table, a list of rows, or a dict of columns."""
    lines = []
    for number, row in enumerate(_rows(given, key), start=1):
        place = f"{key}, row {number}"
        if not isinstance(row, Mapping):
            raise InputError(
                f"{place}: expected a dict, got {excerpt(row)}. Write a row as in "
                "{'prompt': TEXT, 'answer': TEXT}, or {'messages': TURNS}."
            )
        lines.append(encode(json_line(_plain(row, place, None, 0))))
    if not lines:
        raise InputError(f"{key} has no rows. Add some.")
    return b"".join(lines)


def _rows(given: Any, key: str) -> Iterable[Any]:
    if is_a(given, "datasets", "Dataset"):
        return _of_dataset(given)
    if is_a(given, "pandas", "DataFrame"):
        return _of_frame(given, key)
    if is_a(given, "pyarrow", "Table"):
        from refine_core.data.formats.parquet import with_doubles

        _require_distinct(given.column_names, key)
        return (row for batch in given.to_batches() for row in with_doubles(batch).to_pylist())
    if not isinstance(given, Mapping):
        return given  # type: ignore[no-any-return]
    if len({*(sizes := {name: len(column) for name, column in given.items()}).values()}) > 1:
        raise InputError(f"{key}: its columns differ in length: {excerpt(sizes, 200)}.")
    return (dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True))


def _of_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """A transform and a choice of columns count. A format such as torch's would round numbers."""
    if (shown := dataset.format)["type"] == "custom":
        return (row for row in dataset)
    singles = {n for n, x in dataset.features.items() if getattr(x, "dtype", "") == "float32"}
    return (
        {name: np.float32(x) if name in singles and x else x for name, x in row.items()}
        for row in dataset.with_format(None, shown["columns"], shown["output_all_columns"])
    )


def _of_frame(frame: Any, key: str) -> Iterator[dict[str, Any]]:
    """An index with a name is a column too. What pandas counts as missing is None."""
    _require_distinct([*frame.columns], key)
    if named := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(named)
    columns = [zip(column.array, column.isna(), strict=True) for _, column in frame.items()]
    for row in zip(*columns, strict=True):
        yield {name: None if gap else x for name, (x, gap) in zip(frame, row, strict=True)}


def _require_distinct(names: list[Any], key: str) -> None:
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{key} has the column {twice[0]!r} twice. Rename or remove one.")


def scalar(value: Any) -> Any:
    """A path, a member of an enum or a number of numpy's as Python's own; else the value itself."""
    if isinstance(value, np.floating):  # Or a single-precision 0.1 would become 0.10000000149.
        return float(str(value))
    if isinstance(value, np.integer | np.bool_ | np.str_) and not isinstance(value, np.timedelta64):
        return value.item()
    if isinstance(value, Enum) and isinstance(value, str | int):
        return value.value
    return str(value) if isinstance(value, PurePath) else value


def _plain(value: Any, place: str, field: str | None, depth: int) -> Any:
    if (value := scalar(value)) is None or isinstance(value, str | int | float):
        return value
    if depth > limits.NESTING:
        raise InputError(f"{place}: {limits.TOO_DEEP}")
    where = place if field is None else f"{place}, field {field!r}"
    if isinstance(value, Mapping):
        if odd := [name for name in value if not isinstance(name, str)]:
            raise InputError(f"{where}: the name {excerpt(odd[0])} is not text. Rename it.")
        return {name: _plain(x, place, field or name, depth + 1) for name, x in value.items()}
    if is_a(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = value.tolist() if str(value.dtype) == "torch.bfloat16" else value.numpy()
        return _plain(value, place, field, depth + 1)
    if isinstance(value, np.ndarray) and not value.ndim:
        return _plain(value[()], place, field, depth + 1)
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(each, place, field, depth + 1) for each in value]
    if _is_gap(value):
        return None
    fix = next(fix for kind, fix in _FIXES.items() if isinstance(value, kind))
    raise InputError(f"{where}: JSON cannot hold {excerpt(value)}. {fix}, or remove the field.")


def _is_gap(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)
