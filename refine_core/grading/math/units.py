"""Telling a value from the unit or label after it."""

import re
from functools import lru_cache
from typing import NamedTuple

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}
SCALE_WORDS = "|".join(SCALES)
CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee", "₩": "won"}
_NAMES = (
    "millimeter mm;centimeter cm;meter m;kilometer km;inch in inche;foot ft feet;yard yd;mile mi;"
    "milligram mg;gram g;kilogram kg kilo;pound lb gbp;ounce oz;ton tonne;acre;hectare ha;"
    "milliliter ml;liter l;gallon gal;cup;pint;quart qt;millisecond ms;second sec s;minute min;"
    "hour hr h;day;week;month;year yr;decade;century centurie;dollar usd;cent;euro eur;"
    "yuan yen;rupee inr;radian rad;degree ° deg;celsius °c;fahrenheit °f;kelvin;"
    "bit;byte;kilobyte kb;megabyte mb;gigabyte gb;terabyte tb;kbps;mbps;gbps;"
    "watt;kilowatt kw;megawatt mw;kwh;joule;kilojoule kj;calorie cal;kilocalorie kcal;volt;"
    "ampere amp;ohm;newton;pascal pa;kpa;"
    "hertz hz;kilohertz khz;megahertz mhz;gigahertz ghz;mole mol"
)
_UNITS = {name: names.split()[0] for names in _NAMES.split(";") for name in names.split()}
_SYMBOLS = {"W": "watt", "J": "joule", "V": "volt", "N": "newton", "K": "kelvin"}
_SYMBOLS |= {"C": "celsius", "F": "fahrenheit"}
_SPEEDS = {"mph": "mile/hour", "kph": "km/hour", "kmh": "km/hour"}
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
_WORD = r"[A-Za-z][A-Za-z./'-]*(?:\^\{?[23]\}?)?"
_GLUED = r"(?:[cmk]m|[mk]g|ml|mL|ft|lbs?|oz|min|hrs?|mph|[kKMGT]B|kWh?|[kMG]?Hz)(?:/[a-z]+)?"
_SPLIT = re.compile(
    rf"(?P<value>.*?(?:[\d}})%]|\\pi|π)(?: (?:{SCALE_WORDS}|percent)s?)?)"
    rf"(?P<unit> ?° ?(?:[CF]|Celsius|Fahrenheit)?|(?: {_WORD}){{1,4}}|{_GLUED}(?:\^\{{?[23]\}}?)?"
    r"|/(?:hour|day|week|month|year)| \([A-Za-z]{2}[A-Za-z ]*\)| [\u4e00-\u9fff]{1,3} ?)"
)
# Words that change the value, and products of the usual variables.
_NOT_A_UNIT = re.compile(
    r"\b(?:or|and|not|pi|squared|cubed|factorial|halves|thirds?|(?!months)[a-z]{3,}ths|percent"
    rf"|(?:{SCALE_WORDS})s?|sin|cos|tan|log|ln|sqrt|least|most|maybe"
    r"|[a-dxyz]{2}|abc|xyz)\b"
)
_FILLERS = frozenset(
    {"total", "left", "each", "more", "altogether", "overall", "remaining", "unit", "of", "the"}
)
_LONGEST = 300


class Measure(NamedTuple):
    """A known unit, such as km^2 per hour. What is not said is empty."""

    name: str
    power: str
    per: str


def split(text: str, ends_in_text: bool) -> tuple[str, str]:
    r"""Return the value and its unit, which may be empty, of an answer with no text commands.

    A single letter is a variable, unless it was set in `\text` (other than e and i), or is a known
    unit after a bare number and a space.
    """
    match = _SPLIT.fullmatch(text) if len(text) <= _LONGEST else None
    if not match or _NOT_A_UNIT.search(match["unit"].lower()):
        return text, ""
    value, unit = match["value"], match["unit"].strip(" ()")
    if letter := re.match(r"([A-Za-z])(?:[ ^]|$)", unit):
        after_number = re.fullmatch(r"[-+]?[\d.,]+", value) and _name(letter[1])
        if not (after_number or (ends_in_text and letter[1] not in "ei")):
            return text, ""
    return value, unit


@lru_cache(maxsize=1024)
def measure(unit: str) -> Measure | None:
    text = re.sub(r"(?:° ?|degrees? )(?=[CFcf]\b|[Cc]elsius|[Ff]ahrenheit)", "", unit)
    text = _SPEEDS.get(text.lower(), text)
    above, *below = re.split(r" ?/ ?| (?:per|an?|each) ", text, maxsplit=1)
    words = above.split() or [""]
    power = _POWERS.get(words[0].lower().rstrip("."), "") if len(words) > 1 else ""
    word, _, exponent = words[bool(power)].partition("^")
    per, _, per_power = "".join(below).partition("^")
    if (name := _name(word)) is None or (word == "in" and len(words) > 1):
        return None
    return Measure(name, power or exponent.strip("{}"), (_name(per) or "") + per_power.strip("{}"))


def conflict(a: str, b: str) -> bool:
    """Whether both say what they count or measure, and it is not the same."""
    if not (a and b):
        return False
    if (x := measure(a)) and (y := measure(b)):
        names = {x.name, y.name}
        if len(names) > 1 and names not in ({"degree", "celsius"}, {"degree", "fahrenheit"}):
            return True
        return x.power != y.power or bool(x.per and y.per and x.per != y.per)
    things, others = _things(a), _things(b)
    return bool(things and others) and not (things <= others or others <= things)


def is_counted(label: str) -> bool:
    """Whether words after a number say what it counts, as in `5 duck eggs` but not `5 Oak Road`."""
    words = label.split()
    return bool(measure(label)) or (
        label == label.lower() and (len(words) == 1 or any(map(is_plural, words)) or "per" in words)
    )


def is_plural(word: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+[^isu]s|people|children|(?:wo)?men|feet|teeth|sheep", word))


def _name(word: str) -> str | None:
    if word in _SYMBOLS:
        return _SYMBOLS[word]
    word = word.lower().rstrip(".").replace("tre", "ter")
    return _UNITS.get(word) or (_UNITS.get(word[:-1]) if word[1:].endswith("s") else None)


def _things(label: str) -> set[str]:
    """The stems of what is counted: `boxes per day` and `box` give the same."""
    words = re.split(r"(?:^| )(?:per|an?|in|for|on|at) |/", label.lower())[0].split()
    stems = (_name(word) or re.sub(r"(?:ie|e)?s$|[ey]$", "", word) for word in words)
    return {stem for word, stem in zip(words, stems, strict=True) if not {word, stem} & _FILLERS}
