"""What kind of thing a gold is. Its kind, and never its value, guides the search for an answer."""

import re
from dataclasses import dataclass
from functools import lru_cache

from refine_core.grading.math import literal, notation, units

FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sqrt|sin|cos|tan|cot|sec|csc|log|ln|exp|abs|pi|inf"
_NAMES = re.compile(
    rf"\\(?:begin|end)\{{\w+\*?\}}|\\[A-Za-z]+|(?<![A-Za-z])(?:{FUNCTIONS}|infinity|mod|or|and)\b"
)
_PRODUCT = re.compile(r"ab|ac|bc|abc|xy|xz|yz|xyz")
# A postcode, a model or a code, such as 02134, B12, 3M or ORD-7.
_IDENTIFIER = re.compile(r"0\d{3,}|\+\d[\d ()-]{6,}|(?=.*[A-Z])[A-Z\d][A-Za-z\d.-]+|[a-z]+\d[\w.]*")
_SEPARATOR = re.compile(r"[(\[{]|[)\]}]|,(?!\d{3}(?!\d))|;| (?:and|or) |\\text\{ ?(?:and|or) ?\}")


@dataclass(frozen=True)
class Gold:
    text: str
    is_number: bool
    has_unit: bool
    is_equation: bool
    is_words: bool
    parts: int


@lru_cache(maxsize=4096)
def read_gold(gold: str) -> Gold:
    if gold.isascii() and gold.isdecimal():
        return Gold(gold, True, False, False, False, 1)
    text = notation.usual(gold).strip()
    value, unit = literal.value_and_unit(text)
    is_number = literal.is_value(literal.plain(value))
    has_unit = bool(unit) or any(sign in text for sign in units.CURRENCIES)
    parts = 1 if is_number else len(split_list(text))
    return Gold(text, is_number, has_unit, "=" in text, literal.is_words(text), parts)


@lru_cache(maxsize=4096)
def is_math(gold: str) -> bool:
    """Whether it is a number, with what it counts, or a formula, or a list of those."""
    if gold.isdecimal():
        return not _IDENTIFIER.fullmatch(gold)
    text = notation.usual(gold).strip()
    return _is_formula(text) or (
        len(parts := split_list(text)) > 1 and all(map(_is_formula, parts))
    )


def split_list(text: str) -> list[str]:
    """At commas, `and` and `or` outside all brackets."""
    parts, start, depth = [], 0, 0
    for sign in _SEPARATOR.finditer(text):
        depth += (sign[0] in "([{") - (sign[0] in ")]}")
        if not depth and sign[0] not in ")]}":
            parts.append(text[start : sign.start()])
            start = sign.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def has_words(text: str) -> bool:
    """Beside an operator or a digit, two or three letters are a product."""
    bare = _NAMES.sub(" ", text)
    bare = re.sub(r"(?<=[\d^+=*({_])[A-Za-z]{2,3}\b|\b[A-Za-z]{2,3}(?=[\^+=*(}])", "", bare)
    bare = re.sub(r"(?<=[-+=*/] )[A-Za-z]{2}\b|\b[A-Za-z]{2}(?= [-+=*/])", "", bare)
    return any(not _PRODUCT.fullmatch(word) for word in re.findall(r"[^\W\d_π]{2,}", bare))


def _is_formula(text: str) -> bool:
    if literal.is_value(literal.plain(text)) and re.search(r"\d [A-Za-z]|[a-z] \d", text):
        return True
    value, unit = literal.value_and_unit(text)
    is_note = text.endswith(")") and unit == unit.lower()
    if unit and not (is_note or units.is_counted(unit)):
        return False
    value = literal.plain(value)
    if _IDENTIFIER.fullmatch(value) and not re.fullmatch(r"[\d.]+(?:[eE]-?\d+|[AP]M)", value):
        return False
    if literal.is_value(value) or re.fullmatch(r"[a-zπ]", value) or _PRODUCT.fullmatch(value):
        return True
    is_unfinished = re.search(r"[-+#]$|^n/a$|[\u4e00-\u9fff\n]", value, re.IGNORECASE)
    is_symbolic = re.search(rf"[\d\\+*/^=<>π√∞(-]|\b(?:{FUNCTIONS})\b", value)
    return bool(is_symbolic) and not is_unfinished and not has_words(value)
