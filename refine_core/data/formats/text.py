"""Bytes as text in pieces, with every line end as a newline."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import IO

import chardet

from refine_core.config import limits
from refine_core.data.formats.rows import Origin, option
from refine_core.data.remarks import remark
from refine_core.errors import InputError, excerpt

_PIECE = 2**20
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# What Windows saves. With the Baltic cp1257 among them, Western text is often taken for it.
_CODE_PAGES = [f"cp{n}" for n in (*range(1250, 1257), 874, 932, 949)] + ["gb18030", "big5"]
_ENOUGH = re.compile(rb"(?:[\0-\x7f]*+[^\0-\x7f]){256}[^\n]*")
"""The sample. A damaged byte after it is named by its line, and cannot sway the whole file."""
_LINE_END = re.compile(r"\r\r?\n|\r")


def text_of(stream: IO[bytes], origin: Origin, code_pages: bool = True) -> Iterator[str]:
    held = ""
    for piece in _decoded(stream, origin, code_pages):
        if "\0" in piece:
            raise _no_text(origin)
        # A line end may lie across two pieces.
        piece, held = held + piece, ""
        if piece.endswith("\r"):
            cut = 2 if piece.endswith("\r\r") else 1
            piece, held = piece[:-cut], piece[-cut:]
        yield _LINE_END.sub("\n", piece)
    yield _LINE_END.sub("\n", held)


def lines_of(pieces: Iterable[str], origin: Origin) -> Iterator[str]:
    number, rest = 1, ""
    for piece in pieces:
        *whole, rest = (rest + piece).split("\n")
        if len(whole[0] if whole else rest) > limits.ROW_CHARACTERS:
            raise InputError(f"{origin.name}, line {number}: {limits.TOO_LONG}")
        number += len(whole)
        yield from (line + "\n" for line in whole)
    if rest:
        yield rest


def _decoded(stream: IO[bytes], origin: Origin, code_pages: bool) -> Iterator[str]:
    content, line = stream.read(_PIECE), 1
    # Plain ASCII tells nothing of the encoding. It is passed on, so a file is read only once.
    while not origin.source.encoding and content and content.isascii() and b"\0" not in content:
        line += content.count(b"\n")
        yield content.decode()
        content = stream.read(_PIECE)
    content += stream.read(_PIECE)
    encoding = origin.source.encoding or (
        _detected(content, origin, code_pages) if content else "utf-8"
    )
    origin.form.append(name := encoding.removesuffix("-sig").upper())
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        while content:
            yield (text := decoder.decode(content))
            line += text.count("\n")
            content = stream.read(_PIECE)
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        line += content.count(b"\n", 0, getattr(error, "start", 0))
        other = f", or give {option(origin.source, 'encoding NAME')}" if code_pages else ""
        raise InputError(
            f"{origin.name}, line {line}: not {name} text. Save the whole file as UTF-8{other}."
        ) from None


def _detected(content: bytes, origin: Origin, code_pages: bool) -> str:
    found = chardet.detect(
        content,
        max_bytes=enough.end() if (enough := _ENOUGH.match(content)) else len(content),
        include_encodings=_UNICODE + _CODE_PAGES * code_pages,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    if not (encoding := found["encoding"]):
        raise _no_text(origin)
    if encoding not in _UNICODE:
        shown = re.search(r".{0,20}[^\0-\x7f].{0,30}", content.decode(encoding, errors="replace"))
        remark(
            f"{origin.name} is not UTF-8, and is read as {encoding}: {excerpt(shown and shown[0])}."
            f" If that looks wrong, give {option(origin.source, 'encoding NAME')}."
        )
    return encoding


def _no_text(origin: Origin) -> InputError:
    return InputError(
        f"{origin.name} is not text: it has zero bytes or other binary data. Save it as UTF-8."
    )
