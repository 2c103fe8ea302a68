"""A file as rows, or as text. Its content tells its format, whatever its name."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

from refine_core.config import limits
from refine_core.config.job import Source
from refine_core.data.formats.json_rows import INSPECT_LOG, inspect_log_rows, json_rows
from refine_core.data.formats.rows import Origin, Row, numbered
from refine_core.data.formats.tables import table_rows
from refine_core.data.formats.text import lines_of, text_of
from refine_core.errors import InputError
from refine_core.storage.mirror import local_path

_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or a locked workbook. Save it as xlsx or CSV, with no password",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|7z\xbc\xaf|Rar!": "packed, but not by gzip. Unpack it",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Name its data set's folder, or export Parquet",
    rb"%PDF-": "a PDF. Export the rows as CSV",
    rb"(?i)\s*<(?:!doctype|html|\?xml)": "a web page or XML. Download the file itself",
    rb"version https://git-lfs": "only a pointer of Git LFS. Run `git lfs pull`",
}
# A title above a table may open with a bracket too.
_JSON = re.compile(r'\s*(?:\{\s*["\'}]|\[\s*[\[{\]]|[\[{]\s*\Z)')


def file_rows(path: Path, origin: Origin) -> Iterator[Row]:
    with _opened(path, origin) as (stream, start):
        for pattern, what in _REFUSED.items():
            if re.match(pattern, start):
                raise InputError(f"{origin.name} is {what}.")
        if start.startswith(b"PAR1"):
            from refine_core.data.formats.parquet import parquet_values

            with _seekable(stream) as whole:
                yield from numbered(parquet_values(whole, origin), origin)
        elif start.startswith(b"PK\x03\x04") and (
            path.suffix == ".eval" or b"_journal/start.json" in start
        ):
            from refine_core.data.formats.inspect_archives import archive_rows

            with _seekable(stream) as whole:
                yield from archive_rows(whole, origin)
        elif start.startswith(b"PK\x03\x04"):
            from refine_core.data.formats.workbooks import workbook_rows

            with _seekable(stream) as whole:
                yield from workbook_rows(whole, origin)
        else:
            pieces = text_of(stream, origin)
            pieces = chain([first := next(pieces).removeprefix("\ufeff")], pieces)
            if INSPECT_LOG.match(first):
                yield from inspect_log_rows(pieces, origin)
            elif _JSON.match(first) or re.search(r"\.(jsonl?|ndjson)(\.gz)?$", path.name.lower()):
                yield from json_rows(pieces, origin)
            else:
                yield from table_rows(lines_of(pieces, origin), origin)


def read_text(location: str | Path) -> str:
    """Read a file of settings in UTF-8, or in UTF-16."""
    origin, text = Origin(str(location), Source(path=str(location) or ".")), ""
    with _opened(local_path(location), origin) as (stream, _):
        for piece in text_of(stream, origin, code_pages=False):
            if len(text := text + piece) > limits.YAML_CHARACTERS:
                raise InputError(
                    f"{location} has more than the {limits.YAML_CHARACTERS:,} characters that a "
                    "file of settings may have. Check that it is the right file."
                )
    return text


@contextmanager
def _opened(path: Path, origin: Origin) -> Iterator[tuple[IO[bytes], bytes]]:
    """Yield the unpacked content, and its first bytes."""
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            if not stream.peek(2).startswith(b"\x1f\x8b"):
                yield stream, stream.peek(64)[:64]
                return
            origin.form.append("gzip")
            unpacked = stack.enter_context(gzip.GzipFile(fileobj=stream))
            yield unpacked, unpacked.peek(64)[:64]  # type: ignore[misc]
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{origin.name} is a damaged gzip file. Copy or pack it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {origin.name}: {error.strerror}. Check the path.") from None


@contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    if stream.seekable() and not isinstance(stream, gzip.GzipFile):
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy
