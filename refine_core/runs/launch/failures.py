"""Why a rank or a node ended, in a form that can be sent, and weighed against the others'."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from refine_core.errors import GateError, InputError, RefineError, StoppedError, TransientError

_ERRORS = {
    kind.exit_code: kind
    for kind in (RefineError, InputError, GateError, StoppedError, TransientError)
}


class Weight(IntEnum):
    """One failure brings others about. The heaviest is taken for the cause."""

    ECHO = 0
    """A collective that broke."""
    CRASH = 1
    LOST = 2
    STOP = 3
    TRANSIENT = 4
    EXPLAINED = 5


@dataclass(frozen=True)
class Failure:
    message: str
    exit_code: int
    weight: int

    @classmethod
    def of(cls, error: RefineError | OSError) -> Self:
        code = getattr(error, "exit_code", RefineError.exit_code)
        weights = {StoppedError.exit_code: Weight.STOP, TransientError.exit_code: Weight.TRANSIENT}
        return cls(str(error), code, weights.get(code, Weight.EXPLAINED))

    def error(self) -> RefineError:
        return _ERRORS[self.exit_code](self.message)
