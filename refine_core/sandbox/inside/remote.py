"""Calls between the tests and the solution, which run in two sandboxes.

Plain data crosses as a copy, written as JSON and built anew from the receiver's own types. Any
other object stays where it is, and the other side gets a `Proxy`. So nothing that the solution
sends runs in the tests' process, and `==` with an expected value is always decided there.
"""

import builtins
import io
import json
import operator
import os
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from functools import cache, partial
from threading import RLock
from typing import Any, NoReturn

_CHANNEL = 3
_MAPPINGS = (Counter, OrderedDict, defaultdict, dict)
_MUTABLE = {kind.__name__: kind for kind in (*_MAPPINGS, list, set, deque, bytearray)}
_FROZEN = {kind.__name__: kind for kind in (tuple, frozenset)}
_PLAIN = (*_MUTABLE.values(), *_FROZEN.values(), str, bytes, int, float, complex)
_TYPES = {kind.__name__: kind for kind in (*_PLAIN, bool, object, types.GeneratorType)}
_VALUES: dict[str, Callable[[Any], list[Any]]] = {
    # By each type's name, the arguments that build a value again.
    "builtins.complex": lambda x: [x.real, x.imag],
    "builtins.range": lambda x: [x.start, x.stop, x.step],
    "builtins.slice": lambda x: [x.start, x.stop, x.step],
    "array.array": lambda x: [x.typecode, x.tolist()],
    "decimal.Decimal": lambda x: [str(x)],
    "fractions.Fraction": lambda x: [x.numerator, x.denominator],
    "pathlib.PosixPath": lambda x: [str(x)],
    "uuid.UUID": lambda x: [str(x)],
    "datetime.date": lambda x: [x.year, x.month, x.day],
    "datetime.time": lambda x: [x.hour, x.minute, x.second, x.microsecond, x.tzinfo],
    "datetime.datetime": lambda x: [*x.timetuple()[:6], x.microsecond, x.tzinfo],
    "datetime.timedelta": lambda x: [x.days, x.seconds, x.microseconds],
    "datetime.timezone": lambda x: [x.utcoffset(None)],
}
_VIEWS: dict[type, str] = {type(getattr({}, x)()): x for x in ("keys", "values", "items")}
_INTERNAL = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
_FORMATS = ("format", "format_map")
_ORDERS = ("lt", "le", "gt", "ge")
_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OPERATORS = "neg pos invert index contains getitem setitem delitem call".split()  # noqa: SIM905
_FUNCTIONS = (abs, bool, complex, dir, float, format, hash, int, iter, len, next, repr, reversed)
_FORWARDED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{function.__name__: function for function in (*_FUNCTIONS, round, str, setattr, delattr)},
    "getattr": getattr,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "subclasscheck": lambda kind, other: issubclass(other, kind),
    "enter": lambda x: x.__enter__(),
    "exit": lambda x, kind, error, _: x.__exit__(kind, error, None),
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_FORWARDED,
    **{name: getattr(operator, f"__{name}__") for name in (*_ORDERS, *_ARITHMETIC)},
    "equal": lambda a, b: bool(a == b and not a == object()),  # noqa: SIM201
    "contains": lambda x, item: item in x and not _contains_anything(x),
    "deepcopy": lambda x: __import__("copy").deepcopy(x),
    "plain": lambda x: _kind_of(x)(x),
    "await": lambda coroutine: __import__("asyncio").run(coroutine),
}


class Peer:
    """The other process. A `guarded` side shows it only the public parts of what it was given."""

    def __init__(self, guarded: bool) -> None:
        self._guarded, self._lock = guarded, RLock()
        self._reader = os.fdopen(_CHANNEL, "rb")
        self._writer = os.fdopen(_CHANNEL, "wb", closefd=False)
        self._shared: dict[int, Any] = {}
        self._stand_ins: dict[int, Any] = {}
        self._keys: dict[int, int] = {}
        """By the id of each stand-in, the other side's key for its object."""

    def offer(self, value: Any) -> None:
        self._send(["return", self._encode(value, {}), [], ""])

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        sent: dict[int, tuple[int, Any]] = {}
        with self._lock:
            request = self._encode((arguments, *keywords.items()), sent)
            self._send(["ask", operation, request, sys.stdout is not sys.__stdout__])
            try:
                return self.answer([container for _, container in sent.values()])
            except StopIteration:
                if operation == "next":
                    raise
                # It would end a `map` over the test cases as if all had passed.
                raise RuntimeError("The call raised StopIteration.") from None

    def answer(self, containers: list[Any]) -> Any:
        """Serve requests until an answer comes, and give `containers` their new contents."""
        try:
            while (message := json.loads(self._reader.readline()))[0] == "ask":
                self._serve(*message[1:])
            kind, encoded, contents, printed = message
            own = [*containers]
            value = self._decode(encoded, containers)
            for container, items in zip(own, contents, strict=True):
                _fill(container, [self._decode(item, containers) for item in items])
            sys.stdout.write(printed)
        except BaseException:
            _abort()
        if kind == "return":
            return value
        if not isinstance(value, Exception):
            _abort()
        raise value

    def _serve(self, operation: str, request: Any, wants_output: bool) -> None:
        containers: list[Any] = []
        arguments, *keywords = self._decode(request, containers)
        kind, printed = "return", io.StringIO()
        try:
            if self._guarded:
                self._check_access(operation, arguments)
            with redirect_stdout(printed) if wants_output else nullcontext():
                value = _OPERATIONS[operation](*arguments, **dict(keywords))
        except Exception as error:
            kind, value = "raise", error
        seen = {id(x): (place, x) for place, x in enumerate(containers)}
        encoded = self._encode(value, seen)
        contents = [[self._encode(item, seen) for item in _items(x)] for x in containers]
        self._send([kind, encoded, contents, printed.getvalue()])

    def _check_access(self, operation: str, arguments: tuple[Any, ...]) -> None:
        """A value of the sender's own making, such as a path, must not be used on this side."""
        owners = arguments[: 2 if operation in (*_ORDERS, *_ARITHMETIC) else 1]
        if not any(id(owner) in self._shared for owner in owners):
            _abort()
        if operation.endswith("attr"):
            owner, name = arguments[:2]
            is_code = issubclass(type(owner), type | types.FunctionType)
            # A text's `format` can read any attribute.
            is_public = type(name) is str and not name.startswith("__") and name not in _FORMATS
            if not is_public or (is_code and operation != "getattr"):
                raise AttributeError(name)

    def _send(self, message: list[Any]) -> None:
        try:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()
        except OSError:
            _abort()

    def _encode(self, value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
        """`seen` numbers the mutable containers, so that one which occurs twice stays one."""
        kind = type(value)
        if value is None or kind in (bool, str, float) or (kind is int and abs(value) < 1 << 64):
            return value

        def tagged(tag: str, parts: Any) -> list[Any]:
            return [tag, *[self._encode(part, seen) for part in parts]]

        if id(value) in self._keys:
            return ["yours", self._keys[id(value)]]
        if id(value) in seen:
            return ["seen", seen[id(value)][0]]
        if kind in _MUTABLE.values():
            seen[id(value)] = (len(seen), value)
            option = getattr(value, "maxlen", None) if kind is deque else None
            return tagged(
                kind.__name__, [getattr(value, "default_factory", option), *_items(value)]
            )
        if kind in _FROZEN.values():
            return tagged(kind.__name__, value)
        if kind in (int, bytes):
            return [kind.__name__, hex(value) if kind is int else value.hex()]
        if (name := f"{kind.__module__.partition('.')[0]}.{kind.__name__}") in _VALUES:
            return tagged(name, _VALUES[name](value))
        if kind in _VIEWS:
            return tagged("view", [_VIEWS[kind], dict(value.mapping)])
        if kind.__bases__ == (tuple,) and hasattr(kind, "_fields"):
            return tagged("namedtuple", [kind.__name__, value._fields, *value])
        if issubclass(kind, Exception):
            public = {k: x for k, x in vars(value).items() if not k.startswith("_")}
            return tagged("error", [kind, value.args, public, str(value)])
        if kind is type and value in _TYPES.values():
            return ["type", value.__name__]
        if self._guarded and issubclass(kind, _INTERNAL):
            return None
        self._shared[id(value)] = value
        if issubclass(kind, type) and issubclass(value, Exception):
            bases = [base for base in value.__bases__ if issubclass(base, Exception)]
            return tagged("error type", [id(value), value.__module__, value.__name__, *bases])
        if kind is types.CoroutineType:
            return ["coroutine", id(value)]
        return ["proxy", id(value), _kind_of(value).__name__]

    def _decode(self, encoded: Any, seen: list[Any]) -> Any:
        if not isinstance(encoded, list):
            return encoded
        tag, *parts = encoded
        if tag in _MUTABLE:
            container: Any = deque(maxlen=parts[0]) if tag == "deque" else _MUTABLE[tag]()
            seen.append(container)
            option, *items = [self._decode(part, seen) for part in parts]
            if tag == "defaultdict":
                container.default_factory = option
            return _fill(container, items)
        parts = [self._decode(part, seen) for part in parts]
        if tag in _FROZEN:
            return _FROZEN[tag](parts)
        if tag in _VALUES:
            module, name = tag.split(".")
            return getattr(__import__(module), name)(*parts)
        match [tag, *parts]:
            case ["yours", key]:
                return self._shared[key]
            case ["seen", place]:
                return seen[place]
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["view", "keys" | "values" | "items" as name, mapping]:
                return getattr(dict(mapping), name)()
            case ["namedtuple", name, fields, *items]:
                return _named_tuple(name, fields)(*items)
            case ["type", name]:
                return _TYPES[name]
            case ["error", kind, arguments, public, text] if _is_error_type(kind):
                return _error(kind, arguments, public, text)
            case ["error type", key, module, name, *bases] if all(map(_is_error_type, bases)):
                return self._stand_in(key, partial(_error_type, module, name, bases))
            case ["coroutine", key]:
                return _awaited(self, self._stand_in(key, partial(Proxy, self, object)))
            case ["proxy", key, name]:
                return self._stand_in(key, partial(Proxy, self, _TYPES[name]))
        raise ValueError(tag)

    def _stand_in(self, key: int, make: Callable[[], Any]) -> Any:
        if key not in self._stand_ins:
            self._stand_ins[key] = stand_in = make()
            self._keys[id(stand_in)] = key
        return self._stand_ins[key]


class Proxy:
    """An object of the other process. It is never asked how it compares with plain data."""

    __slots__ = ("_Proxy__kind", "_Proxy__peer")
    __peer: Peer
    __kind: type

    def __init__(self, peer: Peer, kind: type) -> None:
        object.__setattr__(self, "_Proxy__peer", peer)
        object.__setattr__(self, "_Proxy__kind", kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self.__kind

    def __eq__(self, other: object) -> bool:
        if self.__kind in _PLAIN:
            return bool(self.__plain() == other)
        if type(other) is not Proxy:
            return NotImplemented
        return self is other or self.__peer.ask("equal", self, other) is True

    def __deepcopy__(self, _: Any) -> Any:
        return self.__peer.ask("deepcopy", self)

    def __plain(self) -> Any:
        """Of a subclass of a plain type, the value without its methods."""
        if type(value := self.__peer.ask("plain", self)) not in _PLAIN:
            _abort()
        return value

    def _proxy_forward(self, name: str, /, *arguments: Any, **keywords: Any) -> Any:
        return self.__peer.ask(name, self, *arguments, **keywords)

    def _proxy_combine(self, name: str, is_reflected: bool, other: Any) -> Any:
        step = -1 if is_reflected else 1
        if type(other) is Proxy:
            return self.__peer.ask(name, *(self, other)[::step])
        if self.__kind in _PLAIN:
            return _OPERATIONS[name](*(self.__plain(), other)[::step])
        # Told the expected value, it could make `abs(x - 2.5) < 1e-6` or `x / 2.5 < 1.01` true.
        if name == "sub" or name in _ORDERS:
            return NotImplemented
        result = self.__peer.ask(name, *(self, other)[::step])
        is_object = type(result) is Proxy and result.__kind not in _PLAIN
        return result if is_object else NotImplemented


def _method(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda self, /, *rest, **keywords: function(self, *first, *rest, **keywords)


for _name in _FORWARDED:
    setattr(Proxy, f"__{_name}__", _method(Proxy._proxy_forward, _name))
for _name in (*_ORDERS, *_ARITHMETIC):
    setattr(Proxy, f"__{_name}__", _method(Proxy._proxy_combine, _name, False))
for _name in _ARITHMETIC:
    setattr(Proxy, f"__r{_name}__", _method(Proxy._proxy_combine, _name, True))


def _abort() -> NoReturn:
    """The other side has gone or sent nonsense. No `except` in the tests may outlive that."""
    os._exit(1)


def _contains_anything(container: Any) -> bool:
    with suppress(Exception):
        return hasattr(type(container), "__contains__") and object() in container
    return False


def _kind_of(value: Any) -> Any:
    kinds = (*_PLAIN, types.GeneratorType, object)
    return next(kind for kind in kinds if issubclass(type(value), kind))


def _items(container: Any) -> list[Any]:
    is_mapping = isinstance(container, dict)
    return [x for pair in container.items() for x in pair] if is_mapping else [*container]


def _fill(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        if len(old := _items(container)) != len(items) or any(map(operator.is_not, old, items)):
            container.clear()
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
    elif isinstance(container, set):
        if container != {*items}:
            container.clear()
            container.update(items)
    else:
        container.clear()
        container.extend(items)
    return container


@cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


async def _awaited(peer: Peer, coroutine: Proxy) -> Any:
    return peer.ask("await", coroutine)


def _is_error_type(kind: Any) -> bool:
    return issubclass(type(kind), type) and issubclass(kind, Exception)


def _error_type(module: str, name: str, bases: list[type]) -> Any:
    """The standard library's own, or else a likeness. unittest's could skip a test."""
    top, known = module.partition(".")[0], vars(sys.modules.get(module, builtins)).get(name)
    is_standard = top in sys.stdlib_module_names and top != "unittest"
    if is_standard and _is_error_type(known) and known.__module__ == module:
        return known
    text = {"__str__": lambda error: vars(error).get("_text", Exception.__str__(error))}
    return type(name, (*bases,) or (Exception,), text)


def _error(kind: Any, arguments: Any, public: Any, text: str) -> Any:
    try:
        error = kind(*arguments)
    except TypeError:
        error = kind.__new__(kind)
        error.args = arguments
    vars(error).update({k: x for k, x in public.items() if not k.startswith("_")}, _text=text)
    return error
