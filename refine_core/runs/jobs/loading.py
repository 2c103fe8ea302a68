"""Job files and `--set` overrides."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from refine_core.audit.compare import RUN_FILE
from refine_core.config import limits
from refine_core.config.job import Job, Source
from refine_core.config.sections import Fault, Key
from refine_core.data.formats.readers import read_text
from refine_core.errors import Faults, InputError
from refine_core.methods.registry import job_class, method_names
from refine_core.runs.jobs.pipelines import in_full, path_to
from refine_core.runs.jobs.yaml_files import line_of, parse_yaml
from refine_core.storage.from_python import placed
from refine_core.storage.workspace import Workspace

_MOST_ROUNDS = 8


def load_job(path: str | Path, overrides: Sequence[str] = ()) -> Job:
    """Read and validate a job file. Each override is `key=value`, as for `--set`."""
    job = salvage_job(path, overrides, faults := Faults())
    faults.raise_any()
    assert job
    return job


def salvage_job(path: str | Path, overrides: Sequence[str], faults: Faults) -> Job | None:
    """Add each bad key to `faults`, and return the job without them, so that checks can go on.

    A section's rules are tested only once its keys are sound, so this takes several rounds.
    """
    values = parse_yaml(text := read_text(path), str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a job: it needs the keys name, method, model and data.")
    if "format_version" in values and Path(path).name == RUN_FILE:
        values = _stored_in(str(path), text)
    values = with_overrides(values, overrides, str(path))
    keys = [override.partition("=")[0] for override in overrides]
    kind, root, removed = _job_class(values, str(path)), None, list[Key]()
    for _ in range(_MOST_ROUNDS):
        if isinstance(found := kind.attempt(values), Job):
            return found
        root = root or yaml.compose(text, yaml.SafeLoader)
        new = (fault for fault in found if not _follows_from(fault, removed))
        for fault in sorted(new, key=lambda x: line_of(root, path_to(values, _key_of(x))) or 0):
            key_text = ".".join(map(str, own := _key_of(fault)))
            line = line_of(root, path_to(values, own))
            given = next((k for k in keys if f"{key_text}.".startswith(f"{k}.")), None)
            where = f"--set {given}" if given else f"{path}, line {line}" if line else path
            faults.add(InputError(f"{where}: {fault.message}"))
        if any(_is_outline(path_to(values, fault.key)) for fault in found):
            break
        before = values
        for fault in found:
            own = _key_of(fault)
            # Without its address, a served model would be sought on this machine.
            own = own[:-1] if own[1:] and own[-1] in ("url", "base_url") else own
            values = _without(values, path_to(values, own))
            removed.append(own)
        if values == before:
            break
    return None


def _stored_in(path: str, text: str) -> dict[str, Any]:
    """A run's own job, with that run as its output. One from Python has no other file."""
    store = Workspace.at(path.removesuffix(RUN_FILE) or ".").store
    try:
        return {**placed(json.loads(text)["job"], store), "output": store.uri()}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or give the job's file.") from None


def with_overrides(values: dict[str, Any], overrides: Sequence[str], origin: str) -> dict[str, Any]:
    values = in_full(values, origin)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not re.fullmatch(rf"[^.\s]+(\.[^.\s]+){{,{limits.NESTING}}}", key):
            raise InputError(f"--set {override}: write it as key=value, such as sft.batch_size=8.")
        place = path_to(values, tuple(key.split(".")))
        values = in_full(_with(values, place, _override_value(key, value), key), f"--set {key}")
    return values


def parse_job(values: dict[str, Any], origin: str) -> Job:
    values = in_full(values, origin)
    return _job_class(values, origin).parse(values, origin)


def _is_outline(key: Key) -> bool:
    """Whether it says which stages a pipeline has. Without such a key, the rest makes no sense."""
    return key[:1] == ("stages",) and key[2:] in ((), ("name",), ("kind",))


def _job_class(values: dict[str, Any], origin: str) -> type[Job]:
    names = method_names()  # A stale install is no fault of the job's.
    try:
        if values.get("method") is None:
            raise InputError(f"this key is required. Use one of: {', '.join(names)}.")
        kind = job_class(values)
        if "stages" in values and "stages" not in kind.model_fields:
            raise InputError("a job with `stages` names a method as the `kind` of each. Remove it.")
    except InputError as error:
        raise InputError(f"{origin}: method: {error}") from None
    return kind


def _key_of(fault: Fault) -> Key:
    """A rule of the whole job opens with the key that it is about, where there is one."""
    named = re.match(r"[a-z_]+(\.[a-z_]+)+", fault.message)
    return fault.key or (tuple(named[0].split(".")) if named else ())


def _follows_from(fault: Fault, removed: Sequence[Key]) -> bool:
    """Whether it is about a key that was taken out, and not about what the user wrote."""
    own = _key_of(fault)
    inner = [gone for gone in removed if gone[: len(own)] == own and gone]
    is_missing = fault.message.endswith("is required. Add it.")
    cause = fault.message.partition(": ")[2]
    return any(is_missing or re.search(rf"\b{re.escape(str(x[-1]))}\b", cause) for x in inner)


def _without(values: Any, key: Key) -> Any:
    """Return a copy. A lone section stands for the first of a list."""
    if not key or not isinstance(values, dict | list):
        return values
    first, rest = key[0], key[1:]
    if isinstance(values, dict) and first not in values:
        return _without(values, rest) if first == 0 else values
    if isinstance(values, list):
        return [_without(x, rest) if n == first else x for n, x in enumerate(values)]
    if rest and (inner := _without(values[first], rest)) != values[first]:
        return values | {first: inner}
    return {name: value for name, value in values.items() if name != first}


def _override_value(key: str, text: str) -> Any:
    """Lists, sections, null and switches are YAML. All else is text, which the field converts."""
    if text.startswith(("[", "{", '"', "'")) or text in ("null", "true", "false"):
        return parse_yaml(text, f"--set {key}")
    return text


def _with(section: Any, keys: Key, value: Any, whole_key: str) -> Any:
    """Return a changed copy, since a YAML alias may share one section between two keys."""
    if not keys:
        return value
    if isinstance(first := keys[0], int):
        changed = _with(section[first], keys[1:], value, whole_key)
        return [changed if place == first else each for place, each in enumerate(section)]
    if isinstance(section, str) and keys[0] in Source.model_fields.keys() - {"name"}:
        section = {"path": section}
    if not isinstance(section, dict | None):
        raise InputError(
            f"--set {whole_key}: the key above {keys[0]!r} holds a value, not a section. "
            "Set that key whole, such as 'data.train={path: a.csv, weight: 2}'."
        )
    section = section or {}
    return {**section, keys[0]: _with(section.get(keys[0]), keys[1:], value, whole_key)}
