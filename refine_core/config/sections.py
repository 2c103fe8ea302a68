"""A closed section of settings, and what is said of its faults."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from refine_core.errors import Faults, InputError, excerpt, suggest

Key = tuple[str | int, ...]

# What other trainers call these.
_ELSEWHERE = {
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "num_epochs": "num_train_epochs",
    "steps": "max_steps",
    "gradient_accumulation_steps": "batch_size",
    "warmup_ratio": "warmup_steps",
    "max_seq_length": "max_length",
    "max_new_tokens": "max_tokens",
    "model_name_or_path": "model",
    "output_dir": "output",
    "save_steps": "every_steps",
    "bf16": "precision",
    "fp16": "precision",
    "dataset": "train",
    "test": "eval",
    "validation": "eval",
    "gpus": "gpus_per_node",
    "base_url": "url",
    "api_key": "api_key_env",
    "peft": "lora",
}
_FIXES = {
    "string_type": "Put it in quotes.",
    "int_parsing": "Write digits only, as in 1000.",
    "float_parsing": "Write it as in 0.001 or 1e-3.",
    "list_type": "Write it as in [a, b].",
}


class Fault(NamedTuple):
    key: Key
    """What is at fault: a value, or a whole section."""
    message: str


class Settings(BaseModel):
    """A section of a job: closed to unknown keys, and fixed once loaded."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_stray_switches(cls, values: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """Pydantic would take YAML's `yes` and `on` as the number 1."""
        if isinstance(values, dict):
            kinds = {name: field.annotation for name, field in cls.model_fields.items()}
            stray = [
                k for k, v in values.items() if isinstance(v, bool) and kinds.get(k) is not bool
            ]
            values = values | {key: _Switch(values[key]) for key in stray}
        return handler(values)

    @classmethod
    def parse(cls, values: Any, origin: str) -> Self:
        """Validate `values`, and report each fault with its key and where it came from."""
        if isinstance(found := cls.attempt(values), list):
            faults = Faults()
            for fault in found:
                faults.add(InputError(f"{origin}: {fault.message}"))
            faults.raise_any()
        assert isinstance(found, cls)
        return found

    @classmethod
    def attempt(cls, values: Any) -> Self | list[Fault]:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            return [Fault(each["loc"], _describe(cls, dict(each))) for each in error.errors()]


class _Switch:
    """Stands where a switch was given, and fits no type."""

    def __init__(self, value: bool) -> None:
        self.value = value


def section_in(annotation: Any) -> type[Settings] | None:
    """The section that a field holds, be it optional or in a list."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def keys_of(section: type[Settings], above: str = "") -> Iterator[str]:
    """Every key at any depth, with dots."""
    for name, field in section.model_fields.items():
        yield above + name
        if inner := section_in(field.annotation):
            yield from keys_of(inner, f"{above}{name}.")


def sections_of(value: Any, key: str = "") -> Iterator[tuple[str, Settings]]:
    """Every section of loaded settings, with its key."""
    if isinstance(value, Settings):
        yield key, value
    parts = value if isinstance(value, Settings) else enumerate(value)
    for name, each in parts:
        if isinstance(each, Settings | list):
            yield from sections_of(each, f"{key}.{name}".removeprefix("."))


def _describe(root: type[Settings], fault: dict[str, Any]) -> str:
    key, kind, given = fault["loc"], fault["type"], fault["input"]
    if kind in ("extra_forbidden", "invalid_key"):
        key, cause = key[:-1], f"unknown key {excerpt(key[-1])}. {_nearest(root, key)}"
    elif isinstance(given, _Switch):
        *key, name = [part for part in key if str(part).isidentifier()]
        cause = f"{name} is not a switch, but is {given.value}. Give it a value, or quote it."
    elif kind == "value_error":
        cause = str(fault["ctx"]["error"])
    elif kind == "missing":
        cause = "this key is required. Add it."
    elif given is None:
        cause = "this key is empty. Give it a value, indent what belongs to it, or remove it."
    elif kind == "model_type":
        cause = (
            f"expected a section of keys and values, but got {excerpt(given)}. "
            "Write `key: value`, with a space."
        )
    else:
        is_scalar = not isinstance(given, dict | list)
        cause = f"{fault['msg']}, but got {excerpt(given)}. {_FIXES.get(kind, '') * is_scalar}"
    return f"{'.'.join(map(str, key))}: {cause.rstrip()}".removeprefix(": ")


def _nearest(root: type[Settings], key: Key) -> str:
    above = "".join(f"{part}." for part in key[:-1] if isinstance(part, str))
    name, every = str(key[-1])[:100], [*keys_of(root)]
    own = [each.removeprefix(above) for each in every if each.rpartition(".")[0] == above[:-1]]
    if (meant := _ELSEWHERE.get(name, name)) in own:
        return f"Here that is set by {meant!r}."
    places = [each for each in every if each.rpartition(".")[2] == meant]
    if places and all(each.removesuffix(meant) + "path" in every for each in places):
        return f"It belongs to a source, as in `train: {{path: FILE, {meant}: ...}}`."
    if places and not difflib.get_close_matches(name, own, n=1, cutoff=0.85):
        nearest = sorted(places, key=lambda place: (place.count("."), "audit" in place))
        return f"Write it as {' or '.join(nearest[:3])}, and check the indentation."
    return suggest(name, own)
