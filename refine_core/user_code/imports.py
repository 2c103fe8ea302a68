"""Finding the user's own modules that a file imports, without running any of them."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_IMPORTERS = ("import_module", "__import__")


def own_modules(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """The files of these modules and of all that they import, by module name.

    `folder` is where the user's code is. Python's own modules, installed ones and Refine's are left
    out. The standard `modulefinder` cannot do this: it fails on a package without `__init__.py`.
    """
    libraries = [entry for entry in sys.path if _is_library(Path(entry), folder)]
    specs: dict[str, ModuleSpec | None] = {}
    found: dict[str, Path] = {}

    def find(name: str) -> ModuleSpec | None:
        if name not in specs:
            parent, _, last = name.rpartition(".")
            if not parent:
                specs[name] = _top_level(name, folder, libraries)
            elif (package := find(parent)) and package.submodule_search_locations:
                specs[name] = PathFinder.find_spec(last, [*package.submodule_search_locations])
            if (spec := specs.setdefault(name, None)) and (spec.origin or "").endswith(".py"):
                is_package = spec.submodule_search_locations is not None
                found[name] = Path(str(spec.origin))
                waiting.extend(imports_in(found[name], name if is_package else parent))
        return specs[name]

    waiting = [*names]
    while waiting:
        find(waiting.pop())
    return dict(sorted(found.items()))


def imports_in(path: Path, package: str = "") -> Iterator[str]:
    """Every name in a file's imports that may be a module's, also those within functions."""
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Python reports it if it is ever imported.
        return
    for node in ast.walk(tree):
        names: list[str] = []
        match node:
            case ast.Import():
                names = [alias.name for alias in node.names]
            case ast.ImportFrom():
                base = "." * node.level + (node.module or "")
                names = [base, *(f"{base}{'.' * bool(node.module)}{a.name}" for a in node.names)]
            case ast.Call(
                func=ast.Name(id=called) | ast.Attribute(attr=called),
                args=[ast.Constant(value=str(name)), *_],
            ) if called in _IMPORTERS:
                names = [name]
        for name in names:
            with suppress(ImportError):
                yield importlib.util.resolve_name(name, package)


def _top_level(name: str, folder: Path, libraries: list[str]) -> ModuleSpec | None:
    """`folder` comes first, since this process may have loaded a namesake from another one."""
    is_others = name in (*sys.stdlib_module_names, "refine_core", "__main__")
    if is_others or not name.isidentifier():
        return None
    spec = PathFinder.find_spec(name, [*libraries, str(folder)])
    if not (spec and spec.origin):  # Any module comes before a folder without `__init__.py`.
        with suppress(ValueError):
            other = importlib.util.find_spec(name)
            spec = other if other and (other.origin or not spec) else spec
    places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    is_own = any(
        not any(Path(place).is_relative_to(library) for library in libraries)
        for place in places or ()
    )
    return spec if is_own else None


def _is_library(entry: Path, folder: Path) -> bool:
    """Whether Python's own modules are there, or pip installs there."""
    is_usual = (
        entry.name in ("site-packages", "dist-packages") or entry == Path(ast.__file__).parent
    )
    return is_usual or (
        not folder.is_relative_to(entry.resolve()) and any(entry.glob("*.dist-info"))
    )
