"""A job's sources as lists of records: loading, mixing, limits and the held-out split."""

import hashlib
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from refine_core.config import Data, Source
from refine_core.data import arithmetic, flaws, stories
from refine_core.data.fields import Fields
from refine_core.data.preferences import PreferenceReader
from refine_core.data.readers import Row, numbered, read_rows
from refine_core.data.records import Choices, Conversation, Preference, Problem, Response, Steps
from refine_core.data.responses import check_samples, read_responses
from refine_core.errors import InputError, suggest

T = TypeVar("T")
R = TypeVar("R", Steps, Problem, Conversation, Choices, Preference)
Layout = Callable[[Fields, int], T | list[T]]
"""Reads a row, given its number. A list stands for any number of records."""
Split = arithmetic.Split

SOURCE_COLUMN = "source"
_BUILTIN = {
    "arithmetic": arithmetic.word_problems,
    "choices": arithmetic.choice_problems,
    "pairs": flaws.pair_problems,
    "steps": stories.step_problems,
}
_BUILTIN_ROWS = {"train": 2000, "eval": 400}
_MOST_FAULTS = 10


@dataclass(frozen=True)
class Splits(Generic[R]):
    train: list[R]
    eval: list[R]


def load_splits(
    data: Data,
    layout: Layout[R],
    seed: int,
    same: Callable[[R], str] | None = None,
    eval_layout: Layout[R] | None = None,
) -> Splits[R]:
    """Rows with one value of `same`, by default their prompt, are never split."""
    key = same or prompt_of
    sources = _load_each(data.train, layout, "train", seed, data.max_train)
    if data.eval is None:
        everything = [record for records in sources for record in records]
        _, held = hold_out(everything, data.max_eval or len(everything), seed, key)
        if not held:
            raise InputError("data.train has too few rows to set any aside. Give data.eval.")
        aside = {key(record) for record in held}
        if isinstance(held[0], Preference):  # Each comparison of a prompt tells something new.
            held = sample([r for r in everything if key(r) in aside], data.max_eval, seed)
        sources = [[r for r in records if key(r) not in aside] for records in sources]
    else:
        held = load_eval(data.eval, eval_layout or layout, seed, data.max_eval)
    train = weighted(data.train, sources, seed, "data.train")
    return Splits(sample(train, data.max_train, seed), held)


def weighted(sources: Sequence[Source], loaded: Sequence[list[T]], seed: int, key: str) -> list[T]:
    """Each source's records, as many times as its weight says."""
    mixed: list[T] = []
    for source, records in zip(sources, loaded, strict=True):
        whole, part = divmod(source.weight, 1)
        mixed += records * int(whole) + sample(records, round(part * len(records)), seed)
    if not mixed:
        raise InputError(f"The weights of {key} leave no row. Raise them.")
    return mixed


def load_eval(
    sources: Sequence[Source], layout: Layout[R], seed: int, limit: int | None
) -> list[R]:
    loaded = _load_each(sources, layout, "eval", seed, limit)
    return sample([record for records in loaded for record in records], limit, seed)


def load_responses(source: Source) -> list[Response]:
    rows = read_rows(source.path)
    by_row = _parse_rows(rows, source, read_responses)
    check_samples([responses[0] for responses in by_row], [row.place for row in rows])
    return [response for responses in by_row for response in responses]


def load_preferences(source: Source) -> list[Preference]:
    reader = PreferenceReader()
    records: list[Preference] = _parse(_rows(source.path, "eval", 0, None), source, reader)
    reader.warn()
    return records


def load_training(source: Source, layout: Layout[T], seed: int) -> list[T]:
    return _parse(_rows(source.path, "train", seed, None), source, layout)


def prompt_of(record: Problem | Conversation | Choices | Preference) -> str:
    """What makes two rows the same problem: all that the model is shown."""
    return json.dumps((record if isinstance(record, Problem) else record.last_question()).prompt)


def source_of(record: Problem | Choices | Preference | Response) -> str | None:
    """The name of its source, if that is one of several."""
    name = record.columns.get(SOURCE_COLUMN)
    return name if isinstance(name, str) and str(record.id).startswith(f"{name}/") else None


def sample(items: Sequence[T], limit: int | None, seed: int) -> list[T]:
    """Return a seeded sample of at most `limit` items, in their order."""
    if limit is None or limit >= len(items):
        return list(items)
    return [items[i] for i in sorted(random.Random(seed).sample(range(len(items)), limit))]


def shuffled(items: Sequence[T], seed: int) -> list[T]:
    return random.Random(seed).sample(items, len(items))


def hold_out(
    items: Sequence[T], limit: int, seed: int, key: Callable[[T], object]
) -> tuple[list[T], list[T]]:
    """Set aside a tenth of the keys, at most `limit`. No copy of a held item stays behind."""
    distinct = {key(item): item for item in items}
    count = min(limit, max(1, len(distinct) // 10), max(0, len(distinct) - 1))
    held = sample(list(distinct.values()), count, seed)
    aside = {key(item) for item in held}
    return [item for item in items if key(item) not in aside], held


def digest(records: Sequence[Problem | Conversation | Choices | Preference]) -> str:
    """Hash the records in use, so that a file may move or change its encoding."""
    total = hashlib.sha256()
    for record in records:
        total.update(json.dumps(vars(record), sort_keys=True, default=str).encode())
    return total.hexdigest()


def _load_each(
    sources: Sequence[Source], layout: Layout[R], split: Split, seed: int, limit: int | None
) -> list[list[R]]:
    loaded = []
    names: set[str] = set()
    for source in sources:
        rows = _rows(source.path, split, seed, limit)
        records: list[R] = _distinct_ids(_parse(rows, source, layout))
        if len(sources) > 1:
            name = source.name or source.path
            if name in names:
                raise InputError(f"data.{split} has {name!r} twice. Give each source its own name.")
            names.add(name)
            records = [
                replace(r, id=f"{name}/{r.id}", columns={**r.columns, SOURCE_COLUMN: name})
                for r in records
            ]
        loaded.append(records)
    return loaded


def _distinct_ids(records: list[R]) -> list[R]:
    """Add the row number to ids that repeat: the audit pools responses by id."""
    if len({str(record.id) for record in records}) == len(records):
        return records
    return [replace(r, id=f"{r.id}#{number}") for number, r in enumerate(records, start=1)]


def _parse(rows: Sequence[Row], source: Source, layout: Layout[T]) -> list[T]:
    by_row = _parse_rows(rows, source, layout)
    if records := [r for own in by_row for r in (own if isinstance(own, list) else [own])]:
        return records
    raise InputError(f"{source.path} has no row that can be used. Give another source.")


def _parse_rows(rows: Sequence[Row], source: Source, layout: Callable[[Fields, int], T]) -> list[T]:
    """The first few bad rows are named together, unless every row is bad."""
    records, faults = [], []
    for number, row in enumerate(rows, start=1):
        try:
            records.append(layout(Fields(row, source.columns), number))
        except InputError as error:
            faults.append(str(error))
            if len(faults) == _MOST_FAULTS:
                faults.append("Later rows were not checked.")
                break
    if faults:
        raise InputError("\n".join(faults if records else faults[:1]))
    return records


def _rows(location: str, split: Split, seed: int, limit: int | None) -> list[Row]:
    if location.startswith("builtin:"):
        name = location.removeprefix("builtin:")
        if name not in _BUILTIN:
            raise InputError(f"There is no built-in data set {name!r}. {suggest(name, _BUILTIN)}")
        count = min(limit or _BUILTIN_ROWS[split], arithmetic.MOST_PROBLEMS)
        return list(numbered(_BUILTIN[name](split, count, seed), location))
    if location.startswith("hf://"):
        return _hub_rows(location, "train" if split == "train" else "test")
    return read_rows(location)


def _hub_rows(location: str, default_split: str) -> list[Row]:
    import datasets

    name, config, split = [*location.removeprefix("hf://").split(":", 2), "", ""][:3]
    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(
            str(Path(name).expanduser()), config or None, split=split or default_split
        )
    except Exception as error:  # The library has no common base class for its errors.
        raise InputError(
            f"Cannot load {location}: {error}\nCheck the name (hf://NAME[:CONFIG[:SPLIT]]), "
            "the network, and HF_TOKEN if the data set is gated."
        ) from None
    return list(numbered(rows, location))
