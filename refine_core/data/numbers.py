"""Gold answers from a table whose decimal mark may be a comma."""

import re

from refine_core.data.fields import Fields
from refine_core.data.rows import UnclearError, option

# A sign, the digits, and an exponent or a unit.
_NUMBER = re.compile(
    r"([-−+$€£]? ?)(\d[\d.,\s]{,40}?)((?:[eE][-+]?\d+)?(?:\s?[^\d\s.,][^\d,]{,20})?)"
)
_THOUSANDS = r"[1-9]\d{0,2}(?:[.\s]\d{3})+"
_WITH_COMMA = re.compile(rf"(?:{_THOUSANDS}|\d+)(?:,\d+)?")
_PLAIN_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def with_decimal_point(gold: str, fields: Fields) -> str:
    """Return the gold as the grader reads numbers. Any other text stays as it is."""
    origin, place = fields.row.origin, fields.row.place
    mark = origin.source.decimal
    if mark == "point" or not (mark or origin.is_table):
        return gold
    if not ((found := _NUMBER.fullmatch(gold)) and _WITH_COMMA.fullmatch(digits := found[2])):
        return gold
    if mark:
        return found[1] + re.sub(r"[^\d,]", "", digits).replace(",", ".") + found[3]
    if "," not in digits and "." not in digits:
        return gold
    how = option(origin.source, "decimal comma")
    fix = f"If 1,5 is one and a half, give {how}. Or `point` keeps it as typed."
    if origin.has_semicolons:
        column = fields.column("gold") or fields.column("solution")
        raise UnclearError(
            f"{place}, field {column!r}: in a file with semicolons, {gold} could be a decimal or "
            f"a large number. {fix}"
        )
    if "," in digits and not _PLAIN_THOUSANDS.fullmatch(digits):
        origin.remark_once("decimal", f"{place}: the gold {gold} is graded as a list. {fix}")
    return gold
