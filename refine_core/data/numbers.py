"""Gold answers from a table whose decimal mark may be a comma."""

import re

from refine_core.data.fields import Fields
from refine_core.data.rows import option

_NUMBER = re.compile(r"([-−+$€£]? ?)(\d[\d., \u00a0\u202f]*?)( ?[%$€£]?)")
_UNCLEAR = re.compile(
    r"\d+,\d+|[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+,\d+|[1-9]\d{0,2}(?:\.\d{3})+"
)
_WITH_COMMA = re.compile(r"(?:[1-9]\d{0,2}(?:[. \u00a0\u202f]\d{3})+|\d+)(?:,\d+)?")


def with_decimal_point(gold: str, fields: Fields) -> str:
    """Return the gold as the grader reads numbers. Any other text stays as it is."""
    origin = fields.row.origin
    mark = origin.source.decimal
    if mark == "point" or not (mark or origin.has_semicolons):
        return gold
    if not (found := _NUMBER.fullmatch(gold)):
        return gold
    sign, digits, unit = found.groups()
    if mark and _WITH_COMMA.fullmatch(digits):
        return sign + re.sub(r"[^\d,]", "", digits).replace(",", ".") + unit
    if not mark and _UNCLEAR.fullmatch(digits):
        raise fields.error(
            "gold" if fields.column("gold") else "solution",
            f"in a file with semicolons, {gold} could be a decimal or a large number. If 1,5 is "
            f"one and a half, give {option('decimal', 'comma')}. Or `point` keeps it as typed.",
        )
    return gold
