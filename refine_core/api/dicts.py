"""A job as a dict. Its rows and functions become files, since stages run in other processes."""

import hashlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from refine_core.api.rows import is_a, is_table, jsonl_of, scalar
from refine_core.config.job import CODE, Data, Settings, Source
from refine_core.config.sections import section_in
from refine_core.errors import Faults, InputError, excerpt
from refine_core.methods.registry import load_method
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.storage.files import json_digest
from refine_core.storage.from_python import functions_file, rows_file, with_texts
from refine_core.user_code import pickled, pickling

_EVAL_SPLITS = ("eval", "test", "validation", "valid", "val", "dev")
_ROW_HINT = "Write each row as a dict, such as {'prompt': TEXT} or {'messages': TURNS}."


class PlainJob:
    """The dict with only what JSON has, and the files that it now names, by their key in a run."""

    def __init__(self, job: Mapping[str, Any]) -> None:
        self.files: dict[str, bytes] = {}
        self._faults = Faults()
        self._functions: dict[str, tuple[Any, list[str]]] = {}
        self._given: dict[str, Any] = {}
        self._lines: dict[str, str] = {}
        self._data_keys, self._code_keys = {"data"}, {"function"}
        stages = job.get("stages", ())
        entries = [x for x in stages if isinstance(x, Mapping)] if _is_list(stages) else []
        for name in (job.get("method"), *(entry.get("kind") for entry in entries)):
            with suppress(InputError):  # The job's own check says what is wrong with it.
                self._learn_keys(load_method(name).job)
        self._sections = {
            "data",
            *(f"{_key_of(x, 'stages', n)}.data" for n, x in enumerate(entries)),
        }
        if not self._data_keys - {"data"}:  # So that a mistyped method is the only fault.
            self._learn_keys(load_method("grpo").job)
        self.values: dict[str, Any] = self._section(job, "")
        self._faults.raise_any()
        if self._functions:
            file = functions_file(json_digest([*self._functions]))
            self.files[file] = pickled.file_of(pickling.dumps(self._functions), self._lines)
            self.values = with_texts(
                self.values, lambda x: f"{file}/{x}" if x in self._functions else x
            )

    def _learn_keys(self, section: type[Settings]) -> None:
        for name, field in section.model_fields.items():
            inner = section_in(field.annotation)
            if CODE in field.metadata or inner is RewardSpec:
                self._code_keys.add(name)
            if inner is Source:
                self._data_keys.add(name)
            elif inner:
                self._learn_keys(inner)

    def _section(self, section: Mapping[Any, Any], above: str) -> dict[Any, Any]:
        values = {}
        for name, value in section.items():
            with self._faults.caught():
                values[name] = self._value(value, f"{above}{name}", name)
        return values

    def _value(self, value: Any, key: str, name: Any) -> Any:
        """`name` is that of the nearest key above it, which says what it may be."""
        if isinstance(value := scalar(value), Settings):
            value = value.model_dump(exclude_unset=True)
        if value is None or isinstance(value, str | int | float):
            return {"train": value} if key == "data" and isinstance(value, str) else value
        if name in self._data_keys:
            return self._data(value, key)
        if name in self._code_keys and callable(value):
            return self._function(value, key, _name_of(value) or _role(key))
        if name == "metrics" and isinstance(value, Mapping):
            return [self._function(x, f"{key}.{own}", own) for own, x in value.items()]
        if isinstance(value, Mapping):
            return self._section(value, f"{key}.")
        if _is_list(value) or isinstance(value, np.ndarray):
            items = [(_key_of(item, key, place), item) for place, item in enumerate(value)]
            return [self._value(item, own, name) for own, item in items]
        if is_a(value, "torch.nn", "Module"):
            fix = "Save it and its tokenizer with `save_pretrained`, and give the folder."
        else:
            fix = f"Only these take a function: {_listed(self._code_keys)}." * callable(value)
        raise InputError(
            f"{key}: a job cannot hold a {type(value).__name__}. "
            + (fix or "Give text, a number, a list or a dict.")
        )

    def _data(self, value: Any, key: str) -> Any:
        """A job's `data` is a section, of which rows alone stand for `train`."""
        if key in self._sections:
            if _is_splits(value):
                value = _by_split(value, key)
            is_section = isinstance(value, Mapping) and "path" not in value
            if is_section and value.keys() & Data.model_fields.keys():
                return self._section(value, f"{key}.")
        if key == "data" and isinstance(value, Mapping) and not _is_source_or_columns(value):
            return self._section(value, "data.")
        if key == "data":
            return {"train": self._data(value, "data.train")}
        if not (_is_list(value) and value and all(map(_is_source, value))):
            return self._source(value, key)
        if len(value) == 1:
            return [self._source(value[0], key)]
        sources = []
        for place, item in enumerate(value):
            sources.append(source := self._source(item, own := f"{key}.{place}"))
            if source["path"] in self.files:  # Else its ids would hold the run's address.
                source.setdefault("name", own)
        return sources

    def _source(self, value: Any, key: str) -> dict[str, Any]:
        if isinstance(value, Settings):
            value = value.model_dump(exclude_unset=True)
        if not isinstance(value, Mapping) or _is_columns(value) or _is_splits(value):
            return {"path": self._path(value, key)}
        options = self._section({k: x for k, x in value.items() if k != "path"}, f"{key}.")
        return options | ({"path": self._path(value["path"], key)} if "path" in value else {})

    def _path(self, value: Any, key: str) -> str:
        if isinstance(value := scalar(value), str):
            if re.search(r"\s", value) and not re.search(r"[/:]|\.\w+$", value):
                with suppress(OSError, ValueError):
                    if Path(value).exists():
                        return value
                raise InputError(f"{key}: {excerpt(value)} is no file. {_ROW_HINT}")
            return value
        if _is_splits(value):
            raise InputError(
                f"{key} has the splits {_listed(value)}. Give one, as in dataset['train']."
            )
        if not (is_table(value) or _is_list(value) or _is_columns(value)):
            fix = "Give a list of dicts, a Dataset, a DataFrame or a path."
            if isinstance(value, Iterator) or is_a(value, "datasets", "IterableDataset"):
                fix = "It may have no end, or be read only once. Make a list of the rows to use."
            raise InputError(f"{key}: cannot read rows from a {type(value).__name__}. {fix}")
        content = jsonl_of(value, key)
        self.files[file := rows_file(key, hashlib.sha256(content).hexdigest())] = content
        return file

    def _function(self, function: Any, key: str, name: Any) -> str:
        if not (callable(function) and str(name).isidentifier()):
            raise InputError(f"{key}: expected a function under a one-word name.")
        survey = pickling.Survey.of(described := _described(function, key), key)
        # Two that start out equal must not become one, as each may keep a state.
        if self._given.setdefault(entry := f"{survey.digest}:{name}", function) is not function:
            entry = f"{json_digest([survey.digest, key])[: len(survey.digest)]}:{name}"
        self._functions[entry] = described, survey.modules
        self._lines |= survey.lines
        return entry


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_splits(value: Any) -> bool:
    return is_a(value, "datasets", "DatasetDict", "IterableDatasetDict")


def _is_columns(value: Any) -> bool:
    """As a slice of a Dataset is."""
    if not isinstance(value, Mapping) or not value or _is_source(value):
        return False
    return all(_is_list(x) or getattr(x, "ndim", 0) for x in value.values())


def _is_source_or_columns(value: Mapping[Any, Any]) -> bool:
    """Any other dict is a section, whose check names a mistyped key."""
    return "path" in value or (_is_columns(value) and not all(map(_holds_rows, value.values())))


def _holds_rows(value: Any) -> bool:
    if _is_list(value):
        return bool(value) and isinstance(value[0], Mapping)
    return is_table(value) or _is_splits(value) or _is_columns(value)


def _is_source(item: Any) -> bool:
    """As opposed to a row, which may have a column `path` too, or be a list of turns."""
    if isinstance(item, Mapping):
        others = item.keys() - Source.model_fields.keys()
        typos = (get_close_matches(str(key), Source.model_fields, cutoff=0.8) for key in others)
        return "path" in item and (not others or (_holds_rows(item["path"]) and all(typos)))
    if _is_list(item):
        return all(isinstance(row, Mapping) and "role" not in row for row in item)
    return isinstance(item, str | PurePath | Source) or is_table(item)


def _by_split(splits: Mapping[str, Any], key: str) -> Any:
    others = [name for name in splits if name != "train"]
    if "train" in splits and not others:
        return splits["train"]
    if "train" in splits and len(others) == 1 and others[0] in _EVAL_SPLITS:
        return {"train": splits["train"], "eval": splits[others[0]]}
    raise InputError(
        f"{key} has the splits {_listed(splits)}. Say which to use: "
        "{'train': dataset['train'], 'eval': dataset[NAME]}."
    )


def _key_of(item: Any, above: str, place: int) -> str:
    """A pipeline's stage goes by its name, which stays when another is put before it."""
    name = (
        item.get("name", item.get("kind"))
        if above == "stages" and isinstance(item, Mapping)
        else None
    )
    return name if isinstance(name, str) and name else f"{above}.{place}"


def _name_of(function: Any) -> str | None:
    name = getattr(function, "__name__", None)
    if name is None:
        return _name_of(function.func if isinstance(function, partial) else type(function))
    return name if str(name).isidentifier() else None


def _role(key: str) -> str:
    """A lambda's name: `scorer`, or `reward_0` for the first of `rewards`."""
    *_, above, last = ["", *key.removesuffix(".function").split(".")]
    return f"{above.removesuffix('s')}_{last}" if last.isdigit() else last.removesuffix("s")


def _described(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    """A partial as the function that is left, from which a tool's schema is made."""
    if not isinstance(function, partial) or not inspect.isroutine(function.func):
        return function
    described = partial(function.func, *function.args, **function.keywords)
    try:
        signature = inspect.signature(described)
    except ValueError as error:
        raise InputError(f"{key}: {error.__cause__ or error}. Correct the partial.") from None
    left = [each for each in signature.parameters.values() if each.name not in function.keywords]
    types = {each.name: each.annotation for each in left if each.annotation is not each.empty}
    vars(described).update(
        __name__=getattr(function, "__name__", function.func.__name__),
        __doc__=vars(function).get("__doc__", function.func.__doc__),
        __signature__=signature.replace(parameters=left),
        __annotations__=types,
        __wrapped__=function.func,
    )
    return described


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(map(str, names)))
