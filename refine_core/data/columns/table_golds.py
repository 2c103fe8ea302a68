"""Gold answers from a table: decimal commas, accountants' signs, and cells that slipped."""

import re

from refine_core.data.columns.fields import Fields
from refine_core.data.formats.rows import UnclearError, option
from refine_core.errors import excerpt

# A sign, the digits, and an exponent or a unit.
_NUMBER = re.compile(
    r"([-−+$€£]? ?)(\d[\d.,\s]{,40}?)((?:[eE][-+]?\d+)?(?:\s?[^\d\s.,][^\d,]{,20})?)"
)
_THOUSANDS = r"[1-9]\d{0,2}(?:[.\s]\d{3})+"
_WITH_COMMA = re.compile(rf"(?:{_THOUSANDS}|\d+)(?:,\d+)?")
_PLAIN_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
_ACCOUNTING = re.compile(
    r"[$€£]? ?\([$€£]? ?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)? ?[%€]?\)|[$€£]?\d[\d.,]*[-−]"
)
_ACCOUNTING_WITH_COMMA = re.compile(r"\(\d[\d.]*,\d+ ?[%€]?\)")
_END_OF_QUESTION = re.compile(r"[a-z]+ [^\n]*\?")


def check_table_gold(gold: str, fields: Fields) -> None:
    origin = fields.row.origin
    if not origin.is_table or origin.source.decimal == "point":
        return
    field = "gold" if fields.column("gold") else "solution"
    has_commas = origin.has_semicolons or origin.source.decimal
    is_signed = _ACCOUNTING.fullmatch(gold) or (
        has_commas and _ACCOUNTING_WITH_COMMA.fullmatch(gold)
    )
    is_slipped = gold[-1] == "?" and _END_OF_QUESTION.fullmatch(gold)
    if not (is_signed or is_slipped):
        return
    question = str(fields.peek("question") or "")
    as_typed = f"To keep it as typed, give {option(origin.source, 'decimal point')}."
    if is_signed and gold not in question:  # There it is a choice's label.
        cause = f"{gold} may be a spreadsheet's negative number. Write its sign first. {as_typed}"
        raise UnclearError(str(fields.error(field, cause)))
    if is_slipped and question[-1:].isalnum():
        cause = f"{excerpt(gold)} may be the question's end. Quote cells that hold a separator."
        raise fields.error(field, f"{cause} {as_typed}")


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
