"""One error family, split by what the caller can do about it."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class RefineError(Exception):
    """The work failed. The message says why and is meant for the user."""

    exit_code = 1


class InputError(RefineError, ValueError):
    """A job, a file or an argument must be corrected."""

    exit_code = 2


class GateError(RefineError):
    """A gate failed. The model and the report are stored all the same."""

    exit_code = 3
    result: Any = None
    """From `train`, the `Result` of the run."""
    stage = "audit"
    """Of a run, the audit whose gate it is."""


class StoppedError(RefineError):
    """SIGTERM stopped the run. Running it again resumes it."""

    exit_code = 143

    def __init__(
        self, message: str = "Stopped by SIGTERM. Run the same command again to resume."
    ) -> None:
        super().__init__(message)


class TransientError(RefineError):
    """A passing fault, such as an unreachable server. Running again resumes."""

    exit_code = 175


class Faults:
    """Gathers the errors of several checks, so that one message has them all."""

    def __init__(self) -> None:
        self.found: list[RefineError] = []

    def add(self, error: RefineError) -> None:
        for part in getattr(error, "parts", [error]):
            if str(part) not in map(str, self.found):
                self.found.append(part)

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
        except (InputError, TransientError) as error:
            self.add(error)

    def reworded(self, reword: Callable[[str], str]) -> "Faults":
        faults = Faults()
        for error in self.found:
            error.args = (reword(str(error)),)
            faults.add(error)
        return faults

    def raise_any(self) -> None:
        if len(self.found) > 1 and any(isinstance(error, InputError) for error in self.found):
            raise SeveralErrors(self.found)
        if self.found:
            is_one = len(self.found) == 1
            raise self.found[0] if is_one else TransientError("\n".join(map(str, self.found)))


class SeveralErrors(InputError):
    def __init__(self, parts: list[RefineError]) -> None:
        items = ("\n- " + str(part).replace("\n", "\n  ") for part in parts)
        super().__init__(f"{len(parts)} problems:{''.join(items)}")
        self.parts = parts

    def __reduce__(self) -> tuple[object, ...]:
        return (SeveralErrors, (self.parts,))


def causes(error: BaseException | None) -> list[BaseException]:
    """The error and those that led to it, also where `from None` hides them."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists them all."""
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Use one of: {', '.join(names)}."


def excerpt(value: object, limit: int = 80) -> str:
    """Quote a user's value on one short line."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def missing_extra(extra: str, needer: str) -> InputError:
    return InputError(
        f"{needer} needs packages that are not installed. Run: pip install 'refine-core[{extra}]'"
    )
