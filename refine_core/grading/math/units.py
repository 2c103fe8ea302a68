"""Telling a value from the unit or label after it."""

import re

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
SCALE_WORDS = "|".join(SCALES)
_NAMES = (
    "millimeter mm;centimeter cm;meter m;kilometer km;inch in inche;foot ft feet;yard yd;mile mi;"
    "milligram mg;gram g;kilogram kg;pound lb;ounce oz;milliliter ml;liter l;gallon gal;"
    "second sec s;minute min;hour hr h;day;week;month;year yr;dollar usd;cent;radian rad;"
    "degree °;celsius °c;fahrenheit °f"
)
_UNITS = {name: names.split()[0] for names in _NAMES.split(";") for name in names.split()}
_WORD = r"[A-Za-z][A-Za-z./'-]*(?:\^\{?[23]\}?)?"
_SPLIT = re.compile(
    rf"(?P<value>.*?(?:[\d}})%]|\\pi)(?: (?:{SCALE_WORDS}|percent)s?)?)"
    rf"(?P<unit> ?° ?[CF]?|(?: {_WORD}){{1,4}}|[cmk]m(?:\^\{{?[23]\}}?)?|[mk]g|ml|ft|lbs?|oz|min)"
)
# Words that change the value, and products of the usual variables.
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|pi|squared|cubed|factorial|halves|thirds?|[a-z]{3,}ths|percent"
    rf"|(?:{SCALE_WORDS})s?|sin|cos|tan|log|ln|sqrt"
    r"|[a-dxyz]{2}|abc|xyz)\b"
)
_LONGEST = 300


def split(text: str, ends_in_text: bool) -> tuple[str, str]:
    r"""Return the value and its unit, which may be empty, of an answer with no text commands.

    A single letter is a variable, unless it was set in `\text` (other than e and i), or is a known
    unit after a bare number and a space.
    """
    match = _SPLIT.fullmatch(text) if len(text) <= _LONGEST else None
    if not match or _NOT_A_UNIT.search(match["unit"].lower()):
        return text, ""
    value, unit = match["value"], match["unit"].strip()
    if letter := re.match(r"([A-Za-z])(?:[ ^]|$)", unit):
        after_number = re.fullmatch(r"[-+]?[\d.,]+", value) and letter[1].lower() in _UNITS
        if not (after_number or (ends_in_text and letter[1] not in "ei")):
            return text, ""
    return value, unit


def conflict(a: str, b: str) -> bool:
    """Whether both are known units of measure, and differ. Any other word is a mere label."""
    (name_a, power_a), (name_b, power_b) = _read(a), _read(b)
    names = {name_a, name_b}
    if None in names or names in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
        return False
    return name_a != name_b or {power_a, power_b} == {"2", "3"}


def _read(unit: str) -> tuple[str | None, str]:
    word, _, power = re.split("[ /]", unit.lower().replace("° ", "°"))[0].partition("^")
    word = word.rstrip(".").replace("tre", "ter")
    singular = word.removesuffix("s") if word != "ms" else word
    return _UNITS.get(word) or _UNITS.get(singular), power.strip("{}")
