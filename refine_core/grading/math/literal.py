"""Comparisons that need no algebra, and so cannot hang. Most answers end here."""

import re
import unicodedata
from fractions import Fraction

from refine_core.grading.math import dates, units

# A decimal with this many significant digits may stand for the exact value that it rounds.
ROUNDED_DIGITS = 6

_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}"
)
_SPACING = re.compile(r"(?<!\\)\\[,;:! ]|\\q?quad|\\displaystyle|\\(?:left|right)(?![a-z])|~")
_DECIMAL = r"(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?(?:[eE][-+]?\d{1,3})?|\.\d+"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<whole>\d+) (?=\d+/))?(?P<top>{_DECIMAL})(?: ?/ ?(?P<bottom>\d+))?"
    rf"(?P<percent> ?%| percent)?(?: (?P<scale>{units.SCALE_WORDS})s?)?"
)
_CLOCK = re.compile(r"(\d{1,2})(?::([0-5]\d)|(?= ?[ap]))(?: ?([ap])\.?m\.?)?", re.IGNORECASE)
_BASE = re.compile(r"([0-9A-Fa-f]+)_\{?\(?(\d+)\)?\}?")
_WORDS = re.compile(r"[^\W\d_]{3,}(?:[ ',-]+[^\W_]+)*|no", re.IGNORECASE)
_ARITHMETIC = re.compile(r"-?[\d.,]+(?: ?(?:[-+*×x÷]|\\times|\\cdot|\\div) ?[\d.,]+)+")
_COMPARISON = re.compile(r"[<>≤≥≠]|!=|\\(?:[lg]eq?|[lg]t|neq?|not)(?![a-z])")
_AMOUNT = re.compile(r"(\d+) ?([A-Za-z]+),?(?: and)? ?")


def tidy(answer: str) -> str:
    """Remove delimiters, emphasis and currency signs, and keep the LaTeX."""
    text = answer.strip().strip("*`").replace("−", "-").replace("\u00a0", " ")
    text = re.sub(r"\\?[$€£¥₹₩]|^(?:\\approx|≈)|^\\[(\[]|\\[)\]]\.?$", "", text)
    text = re.sub(r"\{,\}|,\\! ?", ",", text)
    text = re.sub(r"\\[dt]frac", r"\\frac", text).strip()
    return text if text.endswith(("..", "\\right.")) else text.rstrip(".").strip()


def plain(answer: str) -> str:
    """Also remove text commands and spacing."""
    text = _SPACING.sub(" ", without_text_commands(tidy(answer))).replace("\\%", "%")
    text = re.sub(r" ?\^ ?(?:\\circ|\{\\circ\})", "°", text)
    return " ".join(unicodedata.normalize("NFC", text).split()).replace(" ^", "^")


def without_text_commands(text: str) -> str:
    return _WRAPPER.sub(r" \1 ", text)


def value_and_unit(answer: str) -> tuple[str, str]:
    """With no unit, the value keeps its LaTeX."""
    text = tidy(answer)
    ends_in_text = re.search(rf"{_WRAPPER.pattern}(?:\^\S{{1,3}})?$", text) is not None
    value, unit = units.split(plain(text), ends_in_text)
    return (value, unit) if unit else (text, "")


def compare(gold: str, answer: str) -> bool | None:
    """Return whether the two are equal, or None if only algebra can tell."""
    if gold.isdecimal() and answer.isdecimal() and (gold + answer).isascii():
        return gold.lstrip("0") == answer.lstrip("0")
    if (a := _CLOCK.fullmatch(plain(gold))) and (b := _CLOCK.fullmatch(plain(answer))):
        return _same_time(a, b)
    (gold_value, gold_unit), (value, unit) = value_and_unit(gold), value_and_unit(answer)
    if units.conflict(_currency(gold) or gold_unit, _currency(answer) or unit):
        return False
    gold, answer = plain(gold), plain(answer)
    if _squeezed(gold) == _squeezed(answer):
        return True
    for read in (dates.groups, _amounts):
        if any(both := (read(plain(gold_value)) or read(gold), read(plain(value)) or read(answer))):
            return both[0] == both[1]
    if a := _quantity(plain(gold_value)):
        # Where the gold is a number, `5m` is meters, and no product.
        if glued := re.fullmatch(r"([\d.,]+)([mg])", answer):
            value, unit = glued.groups()
        if b := _quantity(plain(value)):
            return not units.conflict(gold_unit, unit) and _same_quantity(a, b)
        # To repeat the question's sum is no answer, and nor is a bound.
        if _ARITHMETIC.fullmatch(plain(value)) or _COMPARISON.search(answer):
            return False
    a, b = _BASE.fullmatch(gold.replace(" ", "")), _BASE.fullmatch(answer.replace(" ", ""))
    if a and b:
        return (a[1].upper(), a[2]) == (b[1].upper(), b[2])
    if based := a or b:
        return based[1].upper() == (answer if a else gold).upper()
    if _WORDS.fullmatch(gold) and _WORDS.fullmatch(answer):
        # Algebra would read words as products, so that anagrams were equal.
        return gold.casefold() == answer.casefold()
    return None


def canonical(answer: str) -> str:
    """One text for all ways to write a number, whatever its unit. Others lose their styling."""
    if answer.isascii() and answer.isdecimal():
        return answer.lstrip("0") or "0"
    value = plain(value_and_unit(answer)[0])
    value = re.sub(r"^(-?)\\frac ?\{(\d+)\} ?\{(\d+)\}$", r"\1\2/\3", value)
    if number := _quantity(value):
        return str(_value(number))
    return _squeezed(value).casefold() if is_words(value) else _squeezed(value)


def is_words(text: str) -> bool:
    return _WORDS.fullmatch(plain(text)) is not None


def is_value(text: str) -> bool:
    """Whether plain text is a number, a time, a date, or an amount in several units."""
    return bool(_quantity(text) or _CLOCK.fullmatch(text) or dates.groups(text) or _amounts(text))


def is_plain_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+(?:\.\d+)?", text.strip()) is not None


def _currency(answer: str) -> str:
    """Two dollar signs enclose a formula."""
    sign = re.match(r"\$?-?\\(\$)|-?([€£¥₹₩])|-?(\$)(?!.*\$)", answer.strip())
    return units.CURRENCIES[sign[sign.lastindex or 0]] if sign else ""


def _amounts(text: str) -> list[tuple[str, units.Measure | None]] | None:
    """As in `3 hours and 20 minutes`."""
    found = [(number, units.measure(unit)) for number, unit in _AMOUNT.findall(text[:100])]
    is_whole = len(found) > 1 and all(unit for _, unit in found) and not _AMOUNT.sub("", text)
    return found if is_whole else None


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _quantity(text: str) -> re.Match[str] | None:
    match = _QUANTITY.fullmatch(text) if len(text) < 1000 else None
    return None if not match or (match["bottom"] and not int(match["bottom"])) else match


def _value(quantity: re.Match[str]) -> Fraction:
    value = Fraction(re.sub("[, ]", "", quantity["top"])) / int(quantity["bottom"] or 1)
    value = (value + int(quantity["whole"] or 0)) * units.SCALES.get(quantity["scale"], 1)
    return -value if quantity["sign"] == "-" else value


def _same_quantity(a: re.Match[str], b: re.Match[str]) -> bool:
    x, y = _value(a), _value(b)
    if bool(a["percent"]) != bool(b["percent"]):
        return x == y or (x / 100 == y if a["percent"] else x == y / 100)
    if a["bottom"] and not b["bottom"]:
        return rounds_to(x, b["sign"] + b["top"]) or x == y
    if b["bottom"] and not a["bottom"]:
        return rounds_to(y, a["sign"] + a["top"]) or x == y
    return x == y


def rounds_to(exact: Fraction, decimal: str) -> bool:
    """Whether `decimal` is long enough to stand for `exact`, and is its correct rounding."""
    match = re.fullmatch(r"[-+]?(\d*)\.(\d+)", decimal)
    if not match or len((match[1] + match[2]).lstrip("0")) < ROUNDED_DIGITS:
        return False
    return abs(exact - Fraction(decimal)) <= Fraction(1, 2 * 10 ** len(match[2]))


def _same_time(a: re.Match[str], b: re.Match[str]) -> bool:
    def minutes(time: re.Match[str]) -> int:
        hour = int(time[1]) % 12 + 12 * (time[3].lower() == "p") if time[3] else int(time[1])
        return 60 * hour + int(time[2] or 0)

    same_digits = (int(a[1]), int(a[2] or 0)) == (int(b[1]), int(b[2] or 0))
    return minutes(a) == minutes(b) or (same_digits and not (a[3] and b[3]))
