"""A first job file for a method: its starter's values, each under its setting's description."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from refine_core.config.job import Source
from refine_core.config.sections import Settings, section_in
from refine_core.methods.registry import load_method
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.jobs.yaml_files import parse_yaml, read_yaml

_OPENING = """\
# A first {method} job, sized for a CPU. Try it with `refine check FILE`, then `refine run FILE`.
# docs/settings.md has every key; `refine check` prints the defaults of those that are not here.
"""
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DATA = {
    "train": "builtin:arithmetic",
    "eval": "builtin:arithmetic",
    "max_train": 256,
    "max_eval": 64,
}
_OFFERED = {
    "teacher": "{url: http://localhost:8000/v1, model: Qwen/Qwen3-8B}",
    "resources": "{nodes: 1, gpus_per_node: 8}",
    "report_to": "tensorboard",
}
_OF_SECTIONS = {
    "teacher": "A stronger model that writes what this one learns from.",
    "resources": "What `refine submit` asks of a cluster.",
}


def starter(method: str, data: Source | None) -> str:
    given = load_method(method).starter
    own = read_yaml(given) if isinstance(given, Path) else parse_yaml(given, f"{method}'s starter")
    values: dict[str, Any] = {"name": f"my-{method}", "method": method, "model": _MODEL}
    values |= ({} if "data" in own else {"data": _DATA}) | own
    kind = type(parse_job(values, f"{method}'s starter"))
    if data:
        limits = {key: value for key, value in values["data"].items() if key != "eval"}
        values["data"] = limits | {"train": data.model_dump(exclude_defaults=True)}
    lines = [*_lines(kind, values, "")]
    for key, example in _OFFERED.items():
        if (field := kind.model_fields.get(key)) and key not in values:
            lines += ["", f"# {field.description or _OF_SECTIONS[key]}", f"# {key}: {example}"]
    return _OPENING.format(method=method) + "\n".join(lines) + "\n"


def _lines(section: type[Settings], values: dict[str, Any], indent: str) -> Iterator[str]:
    for key, value in values.items():
        field = section.model_fields[key]
        yield from [""] * (not indent)
        mark = f"{indent}# "
        yield from textwrap.wrap(
            field.description or "", 100, initial_indent=mark, subsequent_indent=mark
        )
        if isinstance(value, dict) and (inner := section_in(field.annotation)):
            yield f"{indent}{key}:"
            yield from _lines(inner, value, indent + "  ")
        elif key == "stages" and "method" in values:
            yield f"{key}:"
            for entry in value:
                own = section_in(section.model_fields[entry["name"]].annotation) or section
                first, *others = _lines(own, entry, "    ")
                yield from ("  -", first, *others)
        else:
            # In a list, a value is quoted wherever YAML needs it, and stays on one line.
            style = '"' if isinstance(value, str) and not value.isprintable() else None
            text = yaml.safe_dump(
                [value],
                default_flow_style=True,
                default_style=style,
                allow_unicode=True,
                width=2**30,
            )
            yield f"{indent}{key}: {text.strip()[1:-1]}"
