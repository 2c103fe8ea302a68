"""Runs /tests.py with the solution's names. Its exit status is the verdict."""

import ast
import builtins
import importlib
import re
import sys
import types
from contextlib import suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refine_core.sandbox.inside import remote
else:
    import remote


def solution_names(source: str, nodes: list[ast.AST]) -> dict[str, Any]:
    """Those that the tests mention. None may replace a built-in or a module that they rely on."""
    solution, names, modules = remote.Peer(guarded=True).answer([])
    sys.modules["solution"] = module = types.ModuleType("solution")
    words, found = {*re.findall(r"\w+", source)}, {}
    for name in names:
        if type(name) is str and name in words and not name.startswith("__"):
            imported = dict(modules).get(name, "")
            is_standard = type(imported) is str and imported in sys.stdlib_module_names
            value = importlib.import_module(imported) if is_standard else getattr(solution, name)
            setattr(module, name, value)
            found[name] = value
    # Tests whose only name is a built-in's, as in `assert sum(2, 3) == 5`, mean the solution's.
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    given = [name for name in found if name not in vars(builtins) or used == {name}]
    vars(module)["__all__"] = given
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in sys.stdlib_module_names:
                with suppress(ImportError):
                    if name in found and hasattr(real := __import__(name), attribute):
                        found[name] = real
                        setattr(module, name, real)
    return {name: found[name] for name in given}


def run_uncalled(tree: ast.Module, nodes: list[ast.AST], names: dict[str, Any]) -> None:
    """As pytest or unittest would: `test*` functions, and the `test*` methods of classes."""
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and _is_test_case(kind := names[node.name]):
            unittest = sys.modules["unittest"]
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
            if not suite.run(unittest.TestResult()).wasSuccessful():
                sys.exit(1)
        elif getattr(node, "name", None) in used:
            continue
        elif isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            for method in (name for name in dir(names[node.name]) if name.startswith("test")):
                instance = names[node.name]()
                if set_up := getattr(instance, "setup_method", None):
                    set_up(*[getattr(instance, method)][: set_up.__code__.co_argcount - 1])
                _call(getattr(instance, method))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[:4] == "test":
            _call(names[node.name])


def _is_test_case(kind: Any) -> bool:
    return "unittest" in sys.modules and issubclass(kind, sys.modules["unittest"].TestCase)


def _call(test: Any) -> None:
    if type(result := test()) is types.CoroutineType:
        __import__("asyncio").run(result)


def main() -> None:
    with open("/tests.py", encoding="utf-8") as file:  # noqa: PTH123  (pathlib is slow to import.)
        source = file.read()
    nodes = [*ast.walk(tree := ast.parse(source))]
    tests = types.ModuleType("__main__")
    vars(tests).update(solution_names(source, nodes))
    sys.modules["__main__"] = tests
    if "unittest" in source:  # `run_uncalled` runs its cases, since `exit=False` hides a failure.
        vars(__import__("unittest"))["main"] = lambda *_, **__: None
    try:
        exec(compile(tree, "/tests.py", "exec"), vars(tests))
    except SystemExit as stop:  # Only the tests' own can get here.
        if stop.code:
            raise
    run_uncalled(tree, nodes, vars(tests))


if __name__ == "__main__":
    main()
