"""The `tests` column, which the `code` scorer runs."""

import ast
import sys
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from refine_core.errors import InputError, excerpt

CODE_SCORER, TESTS = "code", "tests"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_EXAMPLE = "Python that raises on failure, such as `assert add(1, 2) == 3`"


def tests_in(columns: Mapping[str, Any], place: str) -> str:
    """A row's tests, which may be a list of statements. Unusable ones raise InputError."""
    tests = columns.get(TESTS)
    if isinstance(tests, list) and all(isinstance(each, str) for each in tests):
        tests = "\n".join(tests)
    if TESTS not in columns:
        fault = f"is not among the columns {excerpt([*columns], 200)}. Add it, with {_EXAMPLE}."
    elif not (isinstance(tests, str) and tests.strip()):
        fault = f"is {excerpt(tests)}. Write {_EXAMPLE}."
    elif not (fault := _fault(tests)):
        return tests
    raise InputError(f"{place}: `{TESTS}`, which the scorer `code` runs, {fault}")


@lru_cache(maxsize=1024)
def _fault(tests: str) -> str:
    """Why they would fail every solution, or pass every one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tree := ast.parse(tests), TESTS, "exec", dont_inherit=True)
    except SyntaxError as error:
        return f"is not valid Python: {error.msg}, on its line {error.lineno or 1}. Correct it."
    except (ValueError, RecursionError, MemoryError) as error:
        return f"is not valid Python: {error or 'it is nested too deeply'}. Correct it."
    for module in _imports(tree):
        if module not in sys.stdlib_module_names and module != "solution":
            return f"imports {module}, and the sandbox has only the standard library. Remove it."
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, _FUNCTIONS) and node.name not in used:
            needs_arguments = len(node.args.posonlyargs + node.args.args) > len(node.args.defaults)
            asserts = node.name == "check" or any(isinstance(x, ast.Assert) for x in ast.walk(node))
            if needs_arguments if node.name.startswith("test") else asserts:
                call = f"{node.name}({'NAME_OF_THE_FUNCTION' * needs_arguments})"
                return f"defines {node.name} and never calls it. Add the line `{call}`."
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            return f"only compares on its line {node.lineno}, which cannot fail. Add `assert`."
    if not any(map(_runs_something, tree.body)):
        return f"checks nothing, so any code would pass. Write {_EXAMPLE}."
    return ""


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "").partition(".")[0]


def _runs_something(node: ast.stmt) -> bool:
    if isinstance(node, _FUNCTIONS):
        return node.name.startswith("test")
    if isinstance(node, ast.ClassDef):
        is_case = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
        has_tests = any(isinstance(x, _FUNCTIONS) and _runs_something(x) for x in node.body)
        return has_tests and (is_case or node.name.startswith("Test"))
    return any(isinstance(each, ast.Assert | ast.Call | ast.Raise) for each in ast.walk(node))
