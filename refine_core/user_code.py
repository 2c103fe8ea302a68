"""Loading the user's own reward functions and tasks."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from refine_core.errors import InputError, suggest

RewardFunction = Callable[..., Sequence[float | None]]
"""TRL's signature: keyword arguments `prompts`, `completions`, `completion_ids` and each column of
the data, all lists. It returns one number for each completion, or None where it does not apply."""

BUILT_IN = ("accuracy", "think_format")


def code_file(spec: str) -> Path | None:
    module = spec.rpartition(":")[0]
    return Path(module).expanduser() if module.endswith(".py") else None


def load_named(spec: str, what: str) -> Any:
    """The function or class that `file.py:name` or `module:name` stands for."""
    module_name, _, name = spec.rpartition(":")
    path = code_file(spec)
    if path and not path.is_file():
        raise InputError(f"The {what} file {path} does not exist. Check the path.")
    try:
        module = _import_file(path) if path else _import_module(module_name)
    except Exception as error:
        raise InputError(f"Cannot import the {what} {spec}: {located(error)}") from None
    if not callable(found := getattr(module, name, None)):
        known = [n for n, value in vars(module).items() if callable(value)] or ["(none)"]
        kind = "function" if what == "reward" else "class"
        raise InputError(f"{module_name} has no {kind} {name!r}. {suggest(name, known)}")
    return found


def load_function(spec: str) -> RewardFunction:
    module_name, _, name = spec.rpartition(":")
    if not module_name:
        raise InputError(
            f"There is no built-in reward {spec!r}. {suggest(spec, BUILT_IN)} "
            "For your own, write file.py:name or module:name."
        )
    function: RewardFunction = load_named(spec, "reward")
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        raise InputError(
            f"The reward {spec} is called with every column of the data. "
            f"Define it as `def {name}(completions, **kwargs)`."
        )
    return function


def _import_module(name: str) -> Any:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.resolve()
    name = "_own" + re.sub(r"\W", "_", str(path))
    if name not in sys.modules:
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception:
            del sys.modules[name]
            raise
    return sys.modules[name]


def located(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(frame.filename).parent == Path(__file__).parent or frame.filename.startswith("<")
    place = "" if is_ours else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
