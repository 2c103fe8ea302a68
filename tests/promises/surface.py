"""Adds what is new to surface.txt, and takes nothing out: `python -m tests.promises.surface`."""

import dataclasses
import inspect
import json
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

import refine_core
from refine_core.audit.metrics import catalog
from refine_core.audit.settings import Suite
from refine_core.config import environment
from refine_core.config.sections import section_in
from refine_core.data.columns.names import NAMES
from refine_core.data.kinds import KINDS
from refine_core.methods.registry import own_methods
from tests.commands_page import commands
from tests.helpers import ROOT

FILE = Path(__file__).with_name("surface.txt")


def _parameters(name, function):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        where = "by name" if own.kind == own.KEYWORD_ONLY else f"at {place}"
        yield f"python {name}({own.name} {where}{'' if own.default is own.empty else ', optional'})"


def _exports():
    for name in refine_core.__all__:
        yield f"python {name}"
        value = getattr(refine_core, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from _parameters(name, value)
        if inspect.isclass(value) and not issubclass(value, refine_core.Settings):
            for key, member in vars(value).items():
                if not key.startswith("_"):
                    yield f"python {name}.{key}"
                    yield from (
                        _parameters(f"{name}.{key}", member) if inspect.isfunction(member) else ()
                    )


def _commands():
    for name, command in commands():
        yield f"command {name}"
        for own in command.params:
            for flag in (*own.opts, *own.secondary_opts):
                yield f"command {name} {flag}{'' if own.required else ' (optional)'}"
            if not own.opts[0].startswith("-"):
                continue
            listed = re.search(r"[<[]([\w|]+\|\w+)", own.get_help_record(typer.Context(command))[0])
            yield from (
                (f"command {name} {own.opts[0]}={x}" for x in listed[1].split("|"))
                if listed
                else ()
            )


def _choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [value for inner in get_args(annotation) for value in _choices(inner)]


def _keys(section, above):
    for name, field in section.model_fields.items():
        yield f"{above}{name}{'' if field.is_required() else ' (optional)'}"
        yield from (f"{above}{name}={value}" for value in _choices(field.annotation))
        if inner := section_in(field.annotation):
            yield from _keys(inner, f"{above}{name}.")


def _values(schema, root, above):
    while "$ref" in schema:
        schema = root[schema["$ref"].split("/")[1]][schema["$ref"].split("/")[2]]
    yield from (f"{above[:-1]}={value}" for value in schema.get("enum", ()))
    any_key = [
        own for key in ("additionalProperties", "items") if isinstance(own := schema.get(key), dict)
    ]
    for name, inner in [*schema.get("properties", {}).items(), *(("*", own) for own in any_key)]:
        yield above + name
        yield from _values(inner, root, f"{above}{name}.")


def surface():
    found = {*_exports(), *_commands(), *_keys(Suite, "suite ")}
    for name, method in own_methods().items():
        found |= {*_keys(method.job, f"job {name}: "), *(f"metric {x}" for x in method.job.metrics)}
    for path in ROOT.glob("charts/*/values.schema.json"):
        found |= {
            *_values(schema := json.loads(path.read_text()), schema, f"chart {path.parent.name}: ")
        }
    found |= {f"kind {name}" for name in KINDS} | {f"metric {name}" for name in catalog.ALL}
    found |= {
        f"column {f}: {name}" for f, groups in NAMES.items() for own in groups for name in own
    }
    names = (
        x for x in vars(environment).values() if isinstance(x, str) and x.startswith("REFINE_")
    )
    return found | {f"variable {name}" for name in names}


def promised():
    return {*FILE.read_text().splitlines()}


def lost():
    """What was required may become optional."""
    now = surface()
    return sorted(promised() - now - {re.sub(r", optional| \(optional\)", "", x) for x in now})


if __name__ == "__main__":
    FILE.touch()
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
