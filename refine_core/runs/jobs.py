"""Job files and `--set` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from refine_core.config import Job
from refine_core.data.readers import read_text
from refine_core.errors import InputError, suggest
from refine_core.methods.registry import METHODS


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value!r} is there twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# A date, as in `name: 2026-03-01`, stays text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Read and validate a job file. Each override is `key=value`, as for `--set`."""
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a job: it needs the keys name, method, model and data.")
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not re.fullmatch(r"[^.\s]+(\.[^.\s]+)*", key):
            raise InputError(f"--set {override}: write it as key=value, such as sft.batch_size=8.")
        values = _with(values, key.split("."), _override_value(key, text), key)
    return parse_job(values, str(path))


def read_yaml(path: str | Path) -> Any:
    return _parse_yaml(read_text(path), str(path))


def parse_job(values: dict[str, Any], origin: str) -> Job:
    method = values.get("method")
    if not isinstance(method, str) or method not in METHODS:
        cause = "this key is required." if method is None else f"there is no method {method!r}."
        raise InputError(f"{origin}: method: {cause} {suggest(str(method), METHODS)}")
    job: Job = METHODS[method].job.parse(values, origin)
    return job


def _parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from None


def _override_value(key: str, text: str) -> Any:
    """Lists, sections, null and switches are YAML. All else is text, which the field converts."""
    if text.startswith(("[", "{", '"', "'")) or text in ("null", "true", "false"):
        return _parse_yaml(text, f"--set {key}")
    return text


def _with(section: Any, keys: list[str], value: Any, whole_key: str) -> Any:
    """Return a changed copy, since a YAML alias may share one section between two keys."""
    if not keys:
        return value
    if not isinstance(section, dict | None):
        raise InputError(
            f"--set {whole_key}: the key above {keys[0]!r} holds a value, not a section. "
            "Set that key whole, such as 'data.train={path: a.csv, weight: 2}'."
        )
    section = section or {}
    return {**section, keys[0]: _with(section.get(keys[0]), keys[1:], value, whole_key)}
