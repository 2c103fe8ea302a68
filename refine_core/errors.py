"""One error family, split by what the caller can do about it."""

import difflib
from collections.abc import Iterable


class RefineError(Exception):
    """The work failed. The message says why and is meant for the user."""

    exit_code = 1


class InputError(RefineError, ValueError):
    """A job, a file or an argument must be corrected."""

    exit_code = 2


class GateError(RefineError):
    """A gate failed. The model and the report are stored all the same."""

    exit_code = 3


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
