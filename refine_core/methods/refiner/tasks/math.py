"""Math word problems, solved by a program over the question's numbers."""

import re
from collections.abc import Iterator, Mapping
from typing import ClassVar

from refine_core.data.math import programs
from refine_core.data.math.programs import DIGITS, OPERATORS, Program, Step, numbers_in
from refine_core.methods.refiner.tasks.base import Mistake, Task

_SIDES = ("first", "second")
_COMMUTATIVE = ("add", "multiply")
_MISSING, _EXTRA = Mistake("missing_operator"), Mistake("extra_operator")
_GOLD = re.compile(
    rf"([-+]?)\$?((?:{DIGITS})(?:[eE][-+]?[0-9]{{1,2}})?)(?:\s*/\s*([1-9][0-9]{{0,17}}))?\.?"
)


class Math(Task[Program]):
    templates: ClassVar[Mapping[str, str]] = {
        "incorrect_operator": "The operator {quote} in #{position} is wrong.",
        "incorrect_number": "The {hint} operand {quote} in #{position} is wrong.",
        _MISSING.kind: "A step is missing.",
        _EXTRA.kind: "There are too many steps.",
    }
    instruction = (
        "Write a program that solves the problem, exactly in the examples' notation. Each step "
        "applies add, subtract, multiply or divide to two of: a numberK, an earlier step's #I, a "
        "constant."
    )
    answer_decides = True

    def show(self, question: str) -> str:
        return programs.with_slots(question)

    def parse(self, question: str, text: str) -> Program | None:
        return programs.parse_program(text, len(numbers_in(question)))

    def write(self, steps: Program) -> str:
        return programs.write_program(steps)

    def execute(self, question: str, steps: Program) -> str | None:
        return programs.run_program(steps, numbers_in(question))

    def is_right(self, answer: str | None, gold: str) -> bool | None:
        if not (found := _GOLD.fullmatch(gold)):
            return None
        value = float(found[1] + found[2].replace(",", "")) / int(found[3] or 1)
        # Golds and constants may be rounded. The caps keep large and tiny golds from being easy.
        room = min(1e-4 * max(1, abs(value)), 0.01, abs(value) / 100)
        return answer is not None and abs(float(answer) - value) <= max(room, 1e-12)

    def oracle(self, question: str, steps: Program, gold: Program) -> Iterator[Mistake]:
        for place, (own, right) in enumerate(zip(steps, gold, strict=False)):
            if len(own.operands) != len(right.operands):  # One is a bare operand.
                break
            if own.operator != right.operator:
                yield _operator(place, own)
            orders = [right.operands, *([right.operands[::-1]] * (right.operator in _COMMUTATIVE))]
            wrong = ([s for s, x in enumerate(own.operands) if x != order[s]] for order in orders)
            yield from (_operand(place, own, side) for side in min(wrong, key=len))
        if more := _operations(steps) - _operations(gold):
            yield _EXTRA if more > 0 else _MISSING

    def perturb(self, question: str, steps: Program) -> Iterator[Program]:
        return (edited for edited, _ in edits(steps, len(numbers_in(question))))

    def conceivable(self, question: str, steps: Program) -> Iterator[Mistake]:
        for place, step in enumerate(steps):
            yield from [_operator(place, step)] if step.operator else []
            yield from (_operand(place, step, side) for side in range(len(step.operands)))
        yield from (_MISSING, _EXTRA)


def edits(program: Program, numbers: int) -> Iterator[tuple[Program, list[Mistake]]]:
    """Each change in one place, with the mistakes that it makes."""
    slots = [f"number{k}" for k in range(numbers)]
    for place, step in enumerate(program):
        for new, made in _step_edits(place, step, [*slots, *(f"#{i}" for i in range(place))]):
            yield (*program[:place], new, *program[place + 1 :]), made
    if len(program) > 1:
        yield program[:-1], [_MISSING]
    kept = program[: _operations(program)]
    last = f"#{len(kept) - 1}" if kept else program[0].operands[0]
    for name in OPERATORS:
        yield from (((*kept, Step(name, (last, slot))), [_EXTRA]) for slot in slots)


def _step_edits(place: int, step: Step, pool: list[str]) -> Iterator[tuple[Step, list[Mistake]]]:
    name, operands = step
    for new in (Step(other, operands) for other in OPERATORS if name and other != name):
        yield new, [_operator(place, new)]
    for side, old in enumerate(operands):
        for other in (each for each in pool if each != old):
            new = Step(name, (*operands[:side], other, *operands[side + 1 :]))
            yield new, [_operand(place, new, side)]
    if name not in _COMMUTATIVE and (new := Step(name, operands[::-1])) != step:
        yield new, [_operand(place, new, 0), _operand(place, new, 1)]


def _operations(program: Program) -> int:
    return sum(bool(step.operator) for step in program)


def _operator(place: int, step: Step) -> Mistake:
    return Mistake("incorrect_operator", place, quote=step.operator)


def _operand(place: int, step: Step, side: int) -> Mistake:
    return Mistake("incorrect_number", place, _SIDES[side], step.operands[side])
