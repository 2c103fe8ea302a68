"""Finding JSON in a reply, and comparing it with a gold, as a whole and field by field."""

import ast
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from refine_core.config import limits
from refine_core.data.formats.json_rows import unique_keys

INVALID = object()
_OPENING = re.compile(r'\{\s*["\'}]|\[\s*(?:[-\d"\[\]{]|true|false|null)')


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON.")


_DECODER = json.JSONDecoder(
    parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse, object_pairs_hook=unique_keys
)


def parse(text: str) -> Any:
    """The value with exact numbers, or `INVALID`."""
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError, ArithmeticError):
        return INVALID
    return INVALID if limits.is_too_deep(value) else value


def parse_gold(gold: str) -> Any:
    """pandas writes a column of objects as Python prints them."""
    if (value := parse(gold)) is INVALID and re.match(r"\[?\{'|\['", gold):
        try:
            return parse(json.dumps(ast.literal_eval(gold)))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return INVALID
    return value


def find_json(text: str) -> str | None:
    """The one object or array in the text. None if one is broken, or if two differ."""
    found: list[tuple[str, Any]] = []
    end = 0
    while opening := _OPENING.search(text, end):
        try:
            value, end = _DECODER.raw_decode(text, opening.start())
        except (ValueError, RecursionError, ArithmeticError):
            return None
        if limits.is_too_deep(value):
            return None
        found.append((text[opening.start() : end], value))
    # Beside an object, `[1]` is a citation.
    found = [each for each in found if not re.fullmatch(r"\[\d+\]", each[0])] or found
    return found[0][0] if found and all(equal(found[0][1], value) for _, value in found) else None


def equal(a: Any, b: Any) -> bool:
    """Python would take `true` for 1."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(equal, a, b))
    return bool(a == b)


def right_fields(gold: Any, answer: Any, above: str = "") -> Iterator[tuple[str, bool]]:
    """Each of the gold's fields, as `a.b`, and whether the answer has it. An array is one field."""
    for key, value in gold.items() if isinstance(gold, dict) else ():
        given = answer.get(key, INVALID) if isinstance(answer, dict) else INVALID
        if isinstance(value, dict) and value:
            yield from right_fields(value, given, f"{above}{key}.")
        else:
            yield above + key, equal(value, given)
