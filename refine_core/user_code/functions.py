"""Loading and calling the user's own rewards, scorers, metrics and tasks."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from refine_core.errors import InputError, RefineError, excerpt, suggest
from refine_core.storage.files import sha256
from refine_core.storage.from_python import pickled_function
from refine_core.telemetry import life
from refine_core.user_code import pickled
from refine_core.user_code.imports import imports_in, own_modules

RewardFunction = Callable[..., Sequence[float | None]]
"""TRL's signature: keyword arguments `prompts`, `completions`, `completion_ids` and each column of
the data, all lists. It returns one number for each completion, or None where it does not apply."""

_LARGEST = 1e30
"""Beyond it, sums of powers overflow."""
_LOADED_WITH: dict[str, set[str]] = {}
"""By each file or module, those beside it that loading it imported, also by a computed name."""


class Asked(Protocol):
    """A problem, or a response to one."""

    @property
    def gold(self) -> str | None: ...
    @property
    def prompt(self) -> list[dict[str, str]]: ...
    @property
    def columns(self) -> Mapping[str, Any]: ...


class UserFunction:
    """A function with the reward signature. `role` is what the user knows it as."""

    def __init__(self, spec: str, role: str) -> None:
        self.spec, self.name, self._role = spec, name_of(spec), role
        self._function = load_named(spec, role)
        self.has_given_nan = False
        """NaN counts as None, but is a fault where None says that it does not apply."""
        parameters = inspect.signature(self._function).parameters.values()
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            raise InputError(
                f"The {role} {shown(spec)} is called with every column of the data. "
                f"Define it as `def {self.name}(completions, **kwargs)`."
            )

    def __call__(self, arguments: Mapping[str, Any]) -> list[float | None]:
        what, count = f"The {self._role} function {self.name}", len(arguments["completions"])
        try:
            values = self._function(**arguments)
            if inspect.iscoroutine(values):
                values = _finished(values)
            values = [*values] if isinstance(values, Iterator) else values
        except (Exception, SystemExit) as error:  # An exit with 0 would pass for a passed gate.
            raise RefineError(f"{what} failed: {located(error)}") from None
        life.mark()
        try:
            numbers = _numbers(values)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            numbers = []
        if len(numbers) != count or any(abs(x or 0) > _LARGEST for x in numbers):
            raise InputError(
                f"{what} returned {excerpt(values)} for {count} completions. "
                "Return a list with one finite number, or None, for each."
            )
        self.has_given_nan |= any(math.isnan(x or 0) for x in numbers)
        return [None if math.isnan(x or 0) else x for x in numbers]


def _numbers(values: Any) -> list[float | None]:
    """From a list, an array or a tensor, whose items may be arrays of one number."""
    is_keyed = hasattr(values, "keys") and not hasattr(values, "tolist")  # As a dict or a table.
    if is_keyed or isinstance(values, str | bytes | Set):
        raise TypeError
    items = [value.item() if hasattr(value, "item") else value for value in values]
    if any(isinstance(item, str | bytes) for item in items):
        raise TypeError
    return [None if item is None else float(item) for item in items]


def arguments_of(
    asked: Sequence[Asked], texts: Sequence[str], turns: Sequence[Sequence[dict[str, Any]]] = ()
) -> dict[str, Any]:
    """A completion is the `turns` of its episode, or else its text as one turn."""
    pairs = zip(turns or [()] * len(texts), texts, strict=True)
    names = dict.fromkeys(name for each in asked for name in each.columns if name != "prompt")
    return {name: [each.columns.get(name) for each in asked] for name in names} | {
        "gold": [each.gold for each in asked],
        "prompts": [[dict(turn) for turn in each.prompt] for each in asked],
        "completions": [
            deepcopy([*own]) or [{"role": "assistant", "content": x}] for own, x in pairs
        ],
    }


@cache
def event_loop() -> asyncio.Runner:
    """One for all calls, since a function may keep a client that is bound to it."""
    (runner := asyncio.Runner()).get_loop().set_default_executor(_DaemonThreads())
    return runner


def _finished(call: Coroutine[Any, Any, Any]) -> Any:
    """A notebook's thread runs a loop already, and a thread can run only one."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        future = asyncio.run_coroutine_threadsafe(call, _loop_beside())
        try:
            return future.result()
        finally:
            future.cancel()
    return event_loop().run(call)


@cache
def _loop_beside() -> asyncio.AbstractEventLoop:
    (loop := asyncio.new_event_loop()).set_default_executor(_DaemonThreads())

    def run() -> None:
        while True:
            with suppress(SystemExit):  # The caller gets it too.
                loop.run_forever()

    threading.Thread(target=run, daemon=True).start()
    return loop


class _DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. A call that hangs holds up neither later calls nor the exit."""

    def submit(self, function: Callable[..., Any], /, *given: Any, **named: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(*given, **named))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future


def is_own(spec: str) -> bool:
    """Whether it is `file.py:name` or `module:name`, and no built-in name."""
    return ":" in spec


def name_of(spec: str) -> str:
    return spec.rpartition(":")[2]


def shown(spec: str) -> str:
    """For messages. The address of a function from Python would tell its author nothing."""
    return name_of(spec) if pickled_function(spec) else spec


def code_file(spec: str) -> Path | None:
    module = spec.rpartition(":")[0]
    return Path(module).expanduser() if module.endswith(".py") else None


def code_digest(specs: Sequence[str], with_imports: bool = False) -> str:
    """The hashes of the files that they name, and of the functions that came from Python."""
    files = [*filter(None, map(code_file, specs))]
    for spec in filter(is_own, specs) if with_imports else ():
        files += imported_files(spec).values()
    functions = [found["digest"] for found in map(pickled_function, specs) if found]
    return " ".join([*map(sha256, files), *functions])


def code_folder(spec: str) -> Path:
    """Where Python looks for the modules that it imports."""
    return path.resolve().parent if (path := code_file(spec)) else Path.cwd()


def imported_files(spec: str) -> dict[str, Path]:
    """The user's own modules that it imports, and for `module:name` that module too."""
    if pickled_function(spec):
        return own_modules(pickled.load(spec).modules, code_folder(spec))
    path, module = code_file(spec), spec.rpartition(":")[0]
    names = [*(imports_in(path) if path else [module]), *_LOADED_WITH.get(_origin(spec), ())]
    return own_modules(names, code_folder(spec))


def _origin(spec: str) -> str:
    return str(path.resolve()) if (path := code_file(spec)) else spec.rpartition(":")[0]


def load_named(spec: str, what: str) -> Any:
    """The function or class that `file.py:name` or `module:name` stands for."""
    if pickled_function(spec):
        return pickled.load(spec).function
    module_name, _, name = spec.rpartition(":")
    path = code_file(spec)
    if path and not path.is_file():
        raise InputError(f"The {what} file {path} does not exist. Check the path.")
    before = set(sys.modules)
    try:
        module = _import_file(path) if path else _import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot import the {what} {spec}: {located(error)}") from None
    loaded = sys.modules.keys() - before - {module.__name__}
    _LOADED_WITH.setdefault(_origin(spec), _within(code_folder(spec), loaded))
    if not callable(found := getattr(module, name, None)):
        known = [n for n, value in vars(module).items() if callable(value)] or ["(none)"]
        kind = "class" if what in ("task", "environment") else "function"
        raise InputError(f"{module_name} has no {kind} {name!r}. {suggest(name, known)}")
    return found


def _within(folder: Path, modules: Set[str]) -> set[str]:
    files = {name: getattr(sys.modules.get(name), "__file__", None) or "" for name in modules}
    return {name for name, file in files.items() if Path(file).is_relative_to(folder)}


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
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def located(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        if line := pickled.LINES.get(f"{frame.filename}:{frame.lineno}"):
            return f"{type(error).__name__}: {error} (in {frame.name}, line {frame.lineno}: {line})"
    frame = frames[-1]
    is_ours = frame.filename == __file__ or frame.filename.startswith("<")
    place = "" if is_ours else f" ({as_mounted(frame.filename)}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"


def as_mounted(text: str) -> str:
    """Without the dated folder that the files of a pod's ConfigMap are links into."""
    return re.sub(r"/\.\.\d{4}(_\d\d){5}\.\d+/", "/", text)
