"""The `code` scorer: the program in a reply, and whether it passes the row's tests."""

import ast
import re
import symtable
import textwrap
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from refine_core.data.columns.code_tests import tests_in
from refine_core.data.records import Response
from refine_core.errors import TransientError, excerpt
from refine_core.grading import trace
from refine_core.grading.confidence import without_confidence
from refine_core.grading.math.pool import Outcome
from refine_core.grading.reply import Reply
from refine_core.sandbox.run import AT_ONCE, require_sandbox
from refine_core.sandbox.testing import passes

LONGEST_REPLY = 200_000
"""In characters. It bounds the parsing, which happens outside the sandbox."""
_BLOCK = re.compile(
    r"^(?P<before>[^`\n]{0,200})(?P<fence>`{3,20}+)[ \t]*+(?P<language>[\w+-]*+)[^`\n]*+\n"
    r"(?P<code>.*?)(?:^[ \t]*+(?P=fence)|(?P=fence)[ \t]*+$|\Z)",
    re.DOTALL | re.MULTILINE,
)
_PYTHON = ("", "python", "python3", "py", "py3")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def judge_code(
    responses: Sequence[Response], texts: Sequence[str]
) -> list[tuple[str | None, Outcome]]:
    """For each response, its program and the outcome. Equal programs are run once."""
    tests = [tests_in(r.columns, f"The problem {excerpt(r.id)}") for r in responses]
    require_sandbox()
    programs = [*map(program_in, texts)]
    pairs = [*zip(programs, tests, strict=True)]
    distinct = [*dict.fromkeys(pairs)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = dict(
            zip(distinct, pool.map(lambda pair: _outcome(*pair), distinct), strict=True)
        )
    return [(pair[0], outcomes[pair]) for pair in pairs]


def program_in(text: str) -> str | None:
    """A reply that is all Python, or else its code blocks without those that only show a use."""
    if len(reply := _reply_in(text)) > LONGEST_REPLY:
        return None
    for bare in (reply, without_confidence(reply)):
        if _is_program(bare := textwrap.dedent(bare).strip()):
            return bare
    blocks = [
        textwrap.dedent(found["code"]).strip()
        for found in _BLOCK.finditer(reply.replace("\r\n", "\n"))
        if found["language"].lower() in _PYTHON
    ]
    valid = [*filter(_is_program, blocks)]
    return "\n\n".join(_needed(valid) or valid[-1:] or blocks[-1:]) or None


def _reply_in(text: str) -> str:
    """A program may hold a tag such as `</s>` in a string, which `Reply` would take out."""
    reply = Reply.of(text).whole
    if trace.is_trace(text):
        return reply
    thought, closed, rest = text.partition("</think>")
    has_reasoning = text.lstrip().startswith("<think>") or "```" not in thought
    raw = rest if closed and has_reasoning else text
    starts_as_code = raw.lstrip().startswith("```") and raw.count("```") == 2
    return raw if starts_as_code or (len(raw) <= LONGEST_REPLY and _is_program(raw)) else reply


def _statements(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tree := ast.parse(code), "reply", "exec", dont_inherit=True)
            return tree.body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _is_program(code: str) -> bool:
    """A lone word or number is valid Python too."""
    return any(
        not isinstance(x, ast.Expr) or isinstance(x.value, ast.Call) for x in _statements(code)
    )


def _needed(blocks: Sequence[str]) -> list[str]:
    """Those with a function or a class, and those that bind a name which such a block lacks."""
    defining = [code for code in blocks if _defines(code)]
    lacking = {name for code in defining for name in _globals(code)[1]}
    lacking -= {name for code in defining for name in _globals(code)[0]}
    chosen = set(defining)
    for code in reversed(blocks):
        bound, read = _globals(code)
        if code not in chosen and (bound & lacking or (defining and _only_imports(code))):
            chosen.add(code)
            lacking = (lacking | read) - bound
    return [code for code in blocks if code in chosen]


def _defines(code: str) -> bool:
    return any(
        isinstance(x, _DEFINITIONS) or isinstance(getattr(x, "value", None), ast.Lambda)
        for x in _statements(code)
    )


def _only_imports(code: str) -> bool:
    return all(isinstance(x, ast.Import | ast.ImportFrom) for x in _statements(code))


def _globals(code: str) -> tuple[set[str], set[str]]:
    """The module's names that a block binds, and those that it reads."""
    with warnings.catch_warnings(action="ignore"):
        tables = [top := symtable.symtable(code, "reply", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = [x for table in tables for x in table.get_symbols()]
    bound = {x.get_name() for x in top.get_symbols() if x.is_assigned() or x.is_imported()}
    return bound, {x.get_name() for x in symbols if x.is_global() and x.is_referenced()}


def _outcome(program: str | None, tests: str) -> Outcome:
    try:
        return program is not None and passes(program, tests)
    except TransientError as error:
        return f"the sandbox failed ({str(error).rstrip('.')})"
