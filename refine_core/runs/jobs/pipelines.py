"""`stages` as a job file has them: the short forms, and where each key is written."""

from contextlib import suppress
from typing import Any

from refine_core.config.job import Data
from refine_core.config.sections import Key
from refine_core.errors import InputError
from refine_core.methods.registry import PIPELINE, load_method, main_section


def _entries(values: dict[str, Any]) -> list[Any]:
    stages = values.get("stages")
    is_pipeline = values.get("method") in (None, PIPELINE) and isinstance(stages, list)
    return [*stages] if is_pipeline and stages else []


def in_full(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """Each entry with its name, a whole `data` section, and its main section's keys as its own."""
    if "stages" in values and values.get("method") is None:
        values = values | {"method": PIPELINE}
    if not (entries := _entries(values)):
        return values
    full = [_in_full(each, origin) if isinstance(each, dict) else each for each in entries]
    for name in (str(each.get("name")) for each in full if isinstance(each, dict)):
        if name in values and name not in load_method(PIPELINE).job.model_fields:
            raise InputError(
                f"{origin}: {name} is a stage. Write its keys in its own entry under `stages`."
            )
    return values | {"stages": full}


def _in_full(entry: dict[str, Any], origin: str) -> dict[str, Any]:
    if isinstance(entry.get("kind"), str):
        entry = {"name": entry["kind"]} | entry
    data = entry.get("data")
    if isinstance(data, dict) and "path" in data:
        limits = {key: value for key, value in data.items() if key in Data.model_fields}
        data = {"train": {key: value for key, value in data.items() if key not in limits}} | limits
    if data is not None:
        entry = entry | {"data": data if isinstance(data, dict) else {"train": data}}
    if isinstance(nested := entry.get(section := _section_of(entry) or ""), dict):
        if twice := [key for key in nested if key in entry]:
            raise InputError(
                f"{origin}: the stage {entry['name']} has {twice[0]} both in `{section}` and "
                "beside it. Keep one."
            )
        entry = {key: value for key, value in entry.items() if key != section} | nested
    return entry


def _section_of(entry: dict[str, Any]) -> str | None:
    with suppress(InputError):  # The job's class says what is wrong with the kind.
        return main_section(load_method(entry.get("kind")))
    return None


def path_to(values: dict[str, Any], key: Key) -> Key:
    """Where values that are `in_full` hold a key. One that starts with a stage's name is in it."""
    for place, entry in enumerate(_entries(values)):
        if key and isinstance(entry, dict) and entry.get("name") == key[0]:
            is_nested = key[2:] and key[1] == _section_of(entry)
            return ("stages", place, *key[2 if is_nested else 1 :])
    return key


def by_name(values: dict[str, Any]) -> dict[str, Any]:
    """A loaded job's values, with each entry as a section under its name."""
    return values | {entry["name"]: entry for entry in _entries(values)}
