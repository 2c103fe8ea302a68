"""Checks of the public functions' arguments, whose types no command line has enforced."""

import os
from numbers import Integral
from typing import Any

from refine_core.errors import InputError, excerpt


def path_text(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} is {excerpt(value)}. Give it as text or as a Path.")
    return os.fsdecode(value)


def require_stage(name: str, value: Any) -> None:
    if not isinstance(value, str | None):
        raise InputError(f"{name} is {excerpt(value)}. Give a stage's name, as in {name}='sft'.")


def ranks(nproc: Any) -> int | None:
    if isinstance(nproc, bool) or not isinstance(nproc, Integral | None):
        raise InputError(f"nproc is {excerpt(nproc)}. Give a whole number, as in nproc=2.")
    return None if nproc is None else int(nproc)


def override_list(given: Any) -> list[str]:
    """One may stand alone."""
    found = [given] if isinstance(given, str) else given
    if not (isinstance(found, list | tuple) and all(isinstance(each, str) for each in found)):
        raise InputError(f"overrides is {excerpt(given)}. Give a list such as ['seed=1'].")
    return [*found]
