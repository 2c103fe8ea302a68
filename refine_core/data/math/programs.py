"""Arithmetic as numbered steps over a question's numbers. Nothing here runs text as code."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import count
from typing import NamedTuple

OPERATORS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++)(?:\.[0-9]++)?+|\.[0-9]++"
SLOT = re.compile(r"\bnumber([0-9]{1,4})(?![0-9])")
_START = r"(?<![\w.)%])[-−]|(?<![\w.])|(?<=[^0-9]\.|[0-9]x)(?=[0-9])"
NUMBER = re.compile(rf"{SLOT.pattern}|(?:{_START})(?:{DIGITS})(?!(?:st|nd|rd|th)\b)")
"""A slot, or a number that is no ordinal and no part of a name."""

_OPERAND = r"\s*(number[0-9]{1,4}|#\s*[0-9]{1,4}|-?[0-9]+(?:\.[0-9]+)?)\s*"
_STEP = re.compile(
    rf"#\s*([0-9]{{1,4}})\s*:\s*+(?:([a-z]+)\s*\({_OPERAND},{_OPERAND}\)|{_OPERAND})"
)
_SPELLINGS = {"substract": "subtract"}  # As in the authors' training file.


class Step(NamedTuple):
    operator: str
    """Empty if the whole program is one operand."""
    operands: tuple[str, ...]
    """Each is `numberK`, an earlier step's `#I`, or a `constant`."""


Program = tuple[Step, ...]


def numbers_in(question: str) -> list[float]:
    """In reading order. A slot's value is unknown, which is NaN."""
    found = NUMBER.finditer(question.replace("−", "-"))
    return [math.nan if each[1] else float(each[0].replace(",", "")) for each in found]


def with_slots(question: str) -> str:
    numbers = count()

    def slot(found: re.Match[str]) -> str:
        before, after = (question[i : i + 1].isalpha() for i in (found.start() - 1, found.end()))
        return f"{' ' * before}number{next(numbers)}{' ' * after}"

    return NUMBER.sub(slot, question)


def constant(text: str) -> str:
    """One spelling for each value."""
    plain = f"{Decimal(text.replace(',', '')):zf}"
    return plain.rstrip("0").removesuffix(".") if "." in plain else plain


def parse_program(text: str, numbers: int) -> Program | None:
    """None if it is no program, or refers to a number or step that is not there."""
    body = text.lower().strip().removesuffix("eos")
    parts = [part.strip() for part in re.split(r"\||(?<=\)) *\n", body)]
    steps: list[Step] = []
    for place, part in enumerate(parts if parts[-1] else parts[:-1]):
        if not (found := _STEP.fullmatch(part)) or int(found[1]) != place:
            return None
        name = _SPELLINGS.get(found[2], found[2] or "")
        operands = [_operand(each, numbers, place) for each in found.groups()[2:] if each]
        if not all(operands) or (name and name not in OPERATORS):
            return None
        steps.append(Step(name, tuple(operands)))
    is_whole = len(steps) == 1 or (steps and all(step.operator for step in steps))
    return tuple(steps) if is_whole else None


def write_program(program: Program) -> str:
    texts = (f"{name} ( {', '.join(own)} )" if name else own[0] for name, own in program)
    return " | ".join([*(f"#{place}: {text}" for place, text in enumerate(texts)), "EOS"])


def run_program(program: Program, numbers: Sequence[float]) -> str | None:
    """The last step's value. None after a division by zero, an overflow or an unknown number."""
    known = {f"number{place}": value for place, value in enumerate(numbers)}
    value = math.nan
    for place, (name, operands) in enumerate(program):
        values = [known[each] if each in known else float(each) for each in operands]
        try:
            value = known[f"#{place}"] = OPERATORS[name](*values) if name else values[0]
        except ZeroDivisionError:
            return None
    return constant(f"{value:.14g}") if math.isfinite(value) else None


def _operand(text: str, numbers: int, steps: int) -> str:
    for prefix, limit in (("number", numbers), ("#", steps)):
        if text.startswith(prefix):
            place = int(text.removeprefix(prefix))
            return f"{prefix}{place}" if place < limit else ""
    return constant(text)
