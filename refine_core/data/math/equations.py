"""Prefix and infix equations as programs."""

import ast
import re
from collections.abc import Iterator, Sequence

from refine_core.data.math.programs import DIGITS, SLOT, Program, Step, constant

_NAMES = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_OTHER_SIGNS = str.maketrans("×·÷−–", "**/--")
_LEAF = re.compile(rf"{SLOT.pattern}|{DIGITS}")
_SIGNED_LEAF = re.compile(rf"{SLOT.pattern}|-?(?:{DIGITS})")
_UNKNOWN = re.compile(r"\A\s*[A-Za-z]\s*=|=\s*(?:[A-Za-z]|-?[0-9][0-9.,]*)\s*\Z")
_MOST_CHARACTERS = 2000

Tree = str | tuple[str, "Tree", "Tree"]


def to_program(equation: str, numbers: Sequence[float]) -> Program | None:
    """A value that the question has becomes its slot; of equal ones, the first that is unused."""
    if len(equation) > _MOST_CHARACTERS:
        return None
    text = _UNKNOWN.sub("", equation.translate(_OTHER_SIGNS)).strip()
    steps: list[Step] = []
    used: set[int] = set()

    def visit(tree: Tree) -> str:
        if not isinstance(tree, str):
            steps.append(Step(_NAMES[tree[0]], (visit(tree[1]), visit(tree[2]))))
            return f"#{len(steps) - 1}"
        if SLOT.fullmatch(tree):
            return tree
        places = [i for i, value in enumerate(numbers) if value == float(constant(tree))]
        if not places:
            return constant(tree)
        used.add(place := min(places, key=used.__contains__))
        return f"number{place}"

    try:
        last = visit(_prefix(text) or _infix(text))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return tuple(steps) or (Step("", (last,)),)


def _prefix(text: str) -> Tree | None:
    stack: list[Tree] = []
    for word in reversed(text.split()):
        if word in _NAMES and len(stack) > 1:
            stack.append((word, stack.pop(), stack.pop()))
        elif _SIGNED_LEAF.fullmatch(word):
            stack.append(word)
        else:
            return None
    return stack[0] if len(stack) == 1 else None


def _infix(text: str) -> Tree:
    """Python's parser sees only signs, brackets and a name in each number's place."""
    if re.search(r"[^-+*/()\s]", _LEAF.sub("", text)):
        raise ValueError
    shape = " ".join(_LEAF.sub(" n ", text).split())
    return _tree(ast.parse(shape, mode="eval").body, (leaf[0] for leaf in _LEAF.finditer(text)))


def _tree(node: ast.expr, leaves: Iterator[str]) -> Tree:
    match node:
        case ast.Name():
            return next(leaves)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)], _tree(left, leaves), _tree(right, leaves)
        case ast.UnaryOp(ast.USub(), operand):
            inner = _tree(operand, leaves)
            is_digits = isinstance(inner, str) and re.fullmatch(DIGITS, inner)
            return f"-{inner}" if is_digits else ("-", "0", inner)
    raise ValueError
