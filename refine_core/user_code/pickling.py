"""Pickling the functions of a notebook or a script, and telling whether one has changed."""

import dis
import functools
import hashlib
import io
import linecache
import marshal
import os
import pickle
import re
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Self, TypeVar

import cloudpickle

from refine_core.config.environment import secrets
from refine_core.errors import InputError

_CACHED = type(functools.cache(len))
_RANDOM = ("random", "numpy.random")
_ATOMS = (type(None), bool, int, float, complex, str)
_CODE = (
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_code", "co_consts"),
    *("co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
)
_ENCLOSING = "__pydantic_parent_namespace__"
"""Every local of the function that defined a pydantic class, used or not."""
# These say where code was written, or what the process has done before, and not what it does.
_INCIDENTAL = {
    *("__file__", "__package__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("_cloudpickle_submodules", _ENCLOSING, "__pydantic_setattr_handlers__"),
    "_original_object_hash",  # Of a transformers generation config.
}

_Seen = ChainMap[int, tuple[int, Any]]
"""By its id, each value's number in the walk, and the value."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's, less the cases in which a copy would not do what the original does."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # With the name of its file, for the source in errors.
            return marshal.loads, (marshal.dumps(value),)
        if value is os.environ:
            return getattr, (os, "environ")
        if isinstance(value, MethodType | BuiltinMethodType):  # A copy would ignore the run's seed.
            name = getattr(value, "__name__", "")
            for module in map(sys.modules.get, _RANDOM):
                if getattr(module, name, None) is value:
                    return getattr, (module, name)
        if isinstance(value, _CACHED) and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, TypeVar) and not _is_importable(value):  # Without a random id.
            make, arguments = self.dispatch_table[TypeVar](value)
            return make, (*arguments[:-1], None)
        if (reduced := super().reducer_override(value)) is NotImplemented:
            return reduced
        if isinstance(value, FunctionType):
            reduced[2][1]["__globals__"] |= _named_in_annotations(value)
        elif len(reduced) > 2:
            if _ENCLOSING in reduced[2][0]:
                reduced[2][0][_ENCLOSING] = None
            # With its tracking id, loading the class here would replace the original's methods.
            return reduced[0], (*reduced[1][:-2], None, None), *reduced[2:]
        return reduced


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Stored runs know it by this name."""
    return functools.lru_cache(**parameters)(function)


def _is_importable(value: Any) -> bool:
    module = sys.modules.get(name := value.__module__)
    return name != "__main__" and getattr(module, value.__name__, None) is value


def _can_be_found(module: str) -> bool:
    """As by a new process: `find_spec` would look in `sys.modules` first."""
    return any(finder.find_spec(module, None) for finder in sys.meta_path)


def _named_in_annotations(function: FunctionType) -> dict[str, Any]:
    """A tool's schema needs them, and under `from __future__ import annotations` they are text."""
    texts = " ".join(each for each in function.__annotations__.values() if isinstance(each, str))
    names = re.findall(r"\w+", re.sub("'[^']*'(?=[],])", "", texts))
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def dumps(value: Any) -> bytes:
    """The pickle itself is searched too, as it has what a survey passes over."""
    try:
        _Pickler(file := io.BytesIO()).dump(value)
        _Secrets().refuse(content := file.getvalue())
    except Exception as error:  # As in a survey.
        raise InputError(f"A function cannot be sent to the stages' processes: {error}") from None
    return content


class _Secrets:
    def __init__(self) -> None:
        self._names = {
            value.encode(encoding, "surrogatepass"): name
            for name, value in secrets().items()
            for encoding in ("utf-8", "utf-32-le")  # The second is NumPy's.
        }

    def refuse(self, content: bytes) -> None:
        for secret, name in self._names.items():
            if secret in content:
                raise ValueError(
                    f"that holds the value of {name}, which would be stored with the run. "
                    f"Read os.environ[{name!r}] inside the function."
                )


@dataclass(frozen=True)
class Survey:
    """What a function consists of, with all that it refers to."""

    digest: str
    """The same in any process and any cell. Comments and blank lines do not count."""
    modules: list[str]
    """Those that are imported again, and not copied."""
    lines: dict[str, str]
    """Its source, by `FILE:LINE`."""

    @classmethod
    def of(cls, function: Any, key: str) -> Self:
        walk = _Walk()
        try:
            digest = walk.digest(function, ChainMap())
        except Exception as error:  # Any object's own way to pickle may raise anything.
            raise InputError(
                f"{key} cannot be sent to the stages' processes{walk.place}: {error}"
            ) from None
        return cls(digest[:16], sorted(walk.modules), walk.lines)


class _Walk:
    """Hashes what would be pickled. The pickle itself has line numbers, and sets in any order."""

    def __init__(self) -> None:
        self.modules, self.lines = set[str](), dict[str, str]()
        self._pickler, self._names = _Pickler(io.BytesIO()), list[str]()
        self._secrets = _Secrets()

    @property
    def place(self) -> str:
        """The variables that led to the value at hand."""
        names = [name for name in self._names if name.isidentifier() and name[:2] != "__"]
        return f", as it uses {names[0]!r}" if names else ""

    def digest(self, value: Any, seen: _Seen) -> str:
        total = hashlib.sha256()
        for part in self._parts(value, seen):
            content = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
            self._secrets.refuse(content)
            total.update(b"%d " % len(content) + content)
        return total.hexdigest()

    def _parts(self, value: Any, seen: _Seen) -> Iterator[str | bytes]:
        yield (kind := type(value)).__name__
        if kind is str:
            # pydantic names a class by its address.
            yield re.sub(r":(\d{7,19})\b", lambda x: ":" if int(x[1]) in seen else x[0], value)
        elif kind is bytes or kind in _ATOMS:
            yield value if kind is bytes else repr(value)
        elif kind is pickle.PickleBuffer or kind is bytearray:
            yield bytes(value)
        elif kind is tuple:
            yield from self._each(value, seen)
        elif isinstance(value, set | frozenset):
            yield "".join(sorted(self.digest(item, seen.new_child()) for item in value))
            yield from self._each([kind, getattr(value, "__dict__", None)], seen)
        elif kind is CodeType:
            self._note(value)
            yield from self._each([getattr(value, name) for name in _CODE], seen)
        elif id(value) in seen:
            yield str(seen[id(value)][0])
        else:
            # The value is held, or another one could get its id.
            seen[id(value)] = sum(map(len, seen.maps)), value
            if kind is dict:
                yield from self._items(value, seen)
            else:
                yield from self._each(value if kind is list else self._reduced(value), seen)

    def _each(self, values: Any, seen: _Seen) -> Iterator[str | bytes]:
        yield str(len(values))
        for value in values:
            yield from self._parts(value, seen)

    def _items(self, values: Mapping[Any, Any], seen: _Seen) -> Iterator[str | bytes]:
        for key, value in values.items():
            name = key if isinstance(key, str) else ""
            # A class gets empty annotations once it is asked for them.
            if name not in _INCIDENTAL and (name != "__annotations__" or value):
                self._names.append(name)
                yield from self._each((key, value), seen)
                self._names.pop()
        yield "end"

    def _reduced(self, value: Any) -> list[Any]:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # Its pickle holds its address.
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return [str(value.dtype), [*value.shape], flat.numpy().tobytes()]
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
        reduced = self._pickler.reducer_override(value)
        if reduced is NotImplemented and isinstance(value, type | FunctionType):
            reduced = value.__qualname__
        elif reduced is NotImplemented:
            reduced = self._by_its_own_way(value)
        elif isinstance(value, type) and str(value.__doc__).startswith(f"{value.__name__}("):
            reduced[2][0].pop("__doc__", None)  # A dataclass's own, with addresses and sets.
        if not isinstance(reduced, str):
            return [[*part] if isinstance(part, Iterator) else part for part in reduced]
        if (module := getattr(value, "__module__", None) or "builtins") == "__main__":
            raise TypeError(f"{reduced} can only be imported. Define it in a module.")
        self._note_module(module)
        return [module, reduced]

    def _by_its_own_way(self, value: Any) -> Any:
        try:
            own = self._pickler.dispatch_table.get(type(value))
            return own(value) if own else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise TypeError(
                f"{str(error).rstrip('.')}. Make that object inside the function, or in a helper "
                "under `functools.cache`, which makes it once in each process."
            ) from None

    def _note_module(self, name: str) -> None:
        top = sys.modules.get(first := name.partition(".")[0])
        if top and first not in self.modules and not _can_be_found(first):
            raise TypeError(
                f"the module {first} cannot be imported by its name. Add its folder to sys.path, "
                "and import it."
            )
        self.modules |= {first, name}

    def _note(self, code: CodeType) -> None:
        for *_, number in code.co_lines():
            if number and (line := linecache.getline(code.co_filename, number).strip()):
                self._secrets.refuse(line.encode(errors="surrogatepass"))
                self.lines[f"{code.co_filename}:{number}"] = line
        module = ""
        for step in dis.get_instructions(code):
            if step.opname == "IMPORT_NAME":
                self.modules.add(module := step.argval)
            elif step.opname == "IMPORT_FROM":
                self.modules.add(f"{module}.{step.argval}")
