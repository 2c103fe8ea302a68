"""inspect_ai's `.eval` logs: a zip archive with a JSON file for each sample."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import IO

from refine_core.config import limits
from refine_core.data.formats.json_rows import json_rows, unfinished_log
from refine_core.data.formats.rows import Origin, Row
from refine_core.errors import InputError

if sys.version_info >= (3, 14):
    import zipfile
else:  # Its entries are packed with zstd.
    from backports.zstd import zipfile


def archive_rows(stream: IO[bytes], origin: Origin) -> Iterator[Row]:
    origin.form.append("an archive")

    def rows_in(name: str) -> Iterator[Row]:
        own = replace(origin, name=f"{origin.name}, {name}", form=[])
        if archive.getinfo(name).file_size > limits.ROW_CHARACTERS:
            raise InputError(f"{own.name}: {limits.TOO_LONG}")
        for row in json_rows(iter([archive.read(name).decode()]), own):
            yield replace(row, place=own.name, origin=origin)

    try:
        with zipfile.ZipFile(stream) as archive:
            names = dict.fromkeys(archive.namelist())  # A retried sample is there twice.
            header = next(rows_in("header.json")).values if "header.json" in names else {}
            yield from unfinished_log(header.get("status", "started"), origin)
            for name in names:
                if name.startswith("samples/") and name.endswith(".json"):
                    yield from rows_in(name)
    except InputError:
        raise
    except Exception as error:  # The library and its codecs have no common base class for errors.
        raise InputError(f"{origin.name} is a damaged log ({error}). Copy it again.") from None
