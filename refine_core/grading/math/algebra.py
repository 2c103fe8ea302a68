"""The worker process that compares formulas with math-verify.

It reads one JSON request from each line of standard input and answers on standard output. The
kernel ends it when a request outlasts its CPU time, even inside a big-integer operation that no
Python handler could interrupt, and even if the parent has died.
"""

import logging
import re
import signal
from dataclasses import replace
from fractions import Fraction
from typing import Any
from unittest.mock import patch

import sympy
from math_verify import LatexExtractionConfig, grader, parse, verify

from refine_core.grading.math import literal
from refine_core.grading.math.pool import serve

_library_numeric_eq = grader.sympy_numeric_eq
_STOCK = LatexExtractionConfig(boxed_match_priority=0)
# Its removal of units also takes variables, such as the t of 3t, and any closing text.
_KEEPING_UNITS = replace(
    _STOCK, normalization_config=replace(_STOCK.normalization_config, units=False)
)


def equal(gold: str, answer: str) -> bool:
    """Compare as math-verify does, but with exact numbers in place of rounded ones."""
    golds, answers = _parse(_prepare(gold)), _parse(_prepare(answer))
    if not golds or not answers or not _may_drop_left_side(golds[0], answers[0]):
        return False
    with patch.object(grader, "sympy_numeric_eq", _numeric_eq):
        return bool(verify(golds, answers, timeout_seconds=None, raise_on_error=True))


def equal_upstream(gold: str, answer: str) -> bool:
    """Compare as the authors of ReFIne do: floats are rounded to two decimals."""
    golds, answers = _parse(gold, _STOCK), _parse(answer, _STOCK)
    return bool(verify(golds, answers, float_rounding=2, timeout_seconds=None))


def is_real_number(text: str) -> bool:
    parsed = _parse(_prepare(text))
    value = parsed[0].doit() if parsed and isinstance(parsed[0], sympy.Expr) else None
    return value is not None and bool(value.is_number and value.evalf().is_real)


def _prepare(text: str) -> str:
    text = literal.value_and_unit(text)[0].replace("°", r"^\circ ")
    text = text.replace("π", r"\pi ").replace("×", r"\times ").replace("**", "^")
    text = re.sub(r"(?:\\?sqrt|√)\(([^()]*)\)|√(\d+)", lambda m: rf"\sqrt{{{m[1] or m[2]}}}", text)
    text = re.sub(r"(\\sqrt\[[^\]]*\])\s*(\w)", r"\1{\2}", text)
    text = re.sub(r"(?<![\\A-Za-z{])(pi|sin|cos|tan|cot|sec|csc|ln|log)\b", r"\\\1 ", text)
    text = text.replace("{pi", r"{\pi ")
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    return text.replace(r"\mathrm{e}", "e").replace("\n", " ")


def _parse(text: str, config: Any = _KEEPING_UNITS) -> list[Any]:
    return list(
        parse(
            rf"\boxed{{{text}}}",
            [config],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=None,
        )
    )


def _may_drop_left_side(gold: Any, answer: Any) -> bool:
    """math-verify reads an equation as its right side, but `2x = 5` is not the answer 5."""
    if not isinstance(answer, sympy.Eq) or grader.is_relation(gold):
        return True
    left = answer.lhs
    if not isinstance(left, sympy.Add | sympy.Mul | sympy.Pow) or not left.free_symbols:
        return True
    # With several unknowns, as in `a + b = 7`, the left side may be what was asked for.
    return len(left.free_symbols) > 1 and not (isinstance(left, sympy.Add) and answer.rhs == 0)


def _numeric_eq(a: Any, b: Any, float_rounding: int, numeric_precision: int) -> bool:
    if not (isinstance(a, sympy.Expr) and isinstance(b, sympy.Expr)) or a.is_Matrix or b.is_Matrix:
        return bool(_library_numeric_eq(a, b, float_rounding, numeric_precision))
    # A percentage equals its number as well as its value.
    if _exact(grader.get_pct_val(a, a)) == _exact(grader.get_pct_val(b, b)):
        return True
    x, y = _exact(a).doit(), _exact(b).doit()
    difference = x - y
    if x == y or difference == 0:
        return True
    if not (x.is_number and y.is_number and x.is_finite and y.is_finite):
        return bool(sympy.expand(difference) == 0)
    for decimal, other, value in ((a, b, y), (b, a, x)):
        is_rounding = decimal.is_Float and not other.is_Float and value.is_real
        digits = str(decimal).rstrip("0") if is_rounding else ""
        if digits and literal.rounds_to(Fraction(str(value.evalf(60))), digits):
            return True
    if difference.is_Rational:
        return False
    # evalf raises its precision as terms cancel, and reports one bit when nothing is left.
    parts = [part for part in difference.evalf(30, maxn=2000).as_real_imag() if part != 0]
    return all(part.is_Float and part._prec <= 1 for part in parts)


def _exact(value: Any) -> Any:
    with sympy.evaluate(False):
        return value.xreplace({f: sympy.Rational(str(f)) for f in value.atoms(sympy.Float)})


def main() -> None:
    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    equal(r"\frac{x}{2}", "0.5 x")  # Loads the parser outside any request's time.
    serve(equal, equal_upstream, is_real_number)


if __name__ == "__main__":
    main()
