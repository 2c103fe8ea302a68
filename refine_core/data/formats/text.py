"""Bytes as text in pieces, with every line end as a newline."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import IO

from refine_core import limits
from refine_core.data.remarks import remark
from refine_core.data.rows import Origin, option
from refine_core.errors import InputError, excerpt

_PIECE = 2**20
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_CODE_PAGES = [f"cp{n}" for n in (1250, 1251, *range(1253, 1259), 874, 932, 936, 949, 950)]
# In cp1252: a run of letters with accents, a symbol inside a word, or a byte that it lacks.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[a-z][\xa3\xa5\xb1\xb3\xb9\xbe\xbf][a-z]{2}"
)
_LINE_END = re.compile(r"\r\r?\n|\r")


def text_of(stream: IO[bytes], origin: Origin, code_pages: bool = True) -> Iterator[str]:
    held = ""
    for piece in _decoded(stream, origin, code_pages):
        if "\0" in piece:
            raise InputError(f"{origin.name} is not text: it has zero bytes. Save it as UTF-8.")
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
    encoding = _marked(content) or origin.source.encoding or _wide(content)
    # The encoding is open for as long as all is ASCII, so a file is read only once.
    while not encoding and content and content.isascii():
        line += content.count(b"\n")
        yield content.decode()
        content = stream.read(_PIECE)
    if not encoding:
        content += stream.read(_PIECE)
        is_utf8 = _is_mostly_utf8(content) or b"\0" in content or not code_pages
        encoding = "utf-8" if is_utf8 else _code_page(content, origin)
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


def _marked(start: bytes) -> str | None:
    return next((name for mark, name in _MARKS if start.startswith(mark)), None)


def _wide(start: bytes) -> str | None:
    """UTF-16 without its mark. Every format opens with ASCII, whose other byte is zero."""
    if re.match(rb"(?:[^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", start) else None


def _is_mostly_utf8(content: bytes) -> bool:
    """A stray byte among UTF-8 is damage. Any code page would garble all the rest."""
    text = content.decode(errors="replace")
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    return 2 * (text.count("\ufffd") - content.count("\ufffd".encode())) <= beyond_ascii


def _code_page(content: bytes, origin: Origin) -> str:
    """The library cannot tell the Latin code pages apart, so it is asked only about others."""
    lines = [line for line in dict.fromkeys(content.splitlines()) if not line.isascii()][:500]
    encoding: str | None = "cp1252"
    if 10 * sum(bool(_NOT_WESTERN.search(line)) for line in lines) > len(lines):
        from charset_normalizer import from_bytes

        found = from_bytes(b"\n".join(lines), cp_isolation=_OTHER_CODE_PAGES)
        best = [m for m in found if (m.chaos, m.coherence) == (found[0].chaos, found[0].coherence)]
        encoding = best[0].encoding if len(best) == 1 else None
    if not encoding:
        raise InputError(
            f"{origin.name} is not UTF-8, and its code page is unclear. "
            f"Save it as UTF-8, or give {option(origin.source, 'encoding NAME')}."
        )
    shown = re.search(r".{0,20}[^\0-\x7f].{0,30}", lines[0].decode(encoding, errors="replace"))
    remark(
        f"{origin.name} is not UTF-8, and is read as {encoding}: {excerpt(shown and shown[0])}. "
        f"If that looks wrong, give {option(origin.source, 'encoding NAME')}."
    )
    return encoding
