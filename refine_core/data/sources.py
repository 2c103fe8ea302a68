"""A job's sources as lists of records: loading, mixing, limits and the held-out split."""

import hashlib
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from refine_core.config.job import Data, Source
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.responses import (
    check_samples,
    has_bare_confidence,
    is_own_gold,
    read_responses,
    with_one_scale,
)
from refine_core.data.locations import Split, rows_at
from refine_core.data.parsing import Layout, Parser
from refine_core.data.records import (
    ENVIRONMENT_ROW,
    Choices,
    Conversation,
    Preference,
    Problem,
    Response,
    Steps,
)
from refine_core.errors import Faults, InputError
from refine_core.storage import recorded

T = TypeVar("T")
R = TypeVar("R", Steps, Problem, Conversation, Choices, Preference)

SOURCE_COLUMN = "source"
_LONG_DIALOGUE, _LARGE_GROUP = 10, 100
"""In prompts. A group up to the first size may always be set aside; up to the second, a fifth."""


@dataclass(frozen=True)
class Splits(Generic[R]):
    train: list[R]
    eval: list[R]
    skipped: int = 0
    """Bad rows that would have been among `eval`."""


class Records(list[T]):
    """What was read, and how many bad rows were skipped beside it."""

    def __init__(self, records: Iterable[T], skipped: int) -> None:
        super().__init__(records)
        self.skipped = skipped

    def sample(self, limit: int | None, seed: int) -> "Records[T]":
        chosen = sample(self, limit, seed)
        return Records(chosen, math.ceil(self.skipped * len(chosen) / len(self)))


def load_splits(
    data: Data,
    layout: Layout[R],
    seed: int,
    same: Callable[[R], str] | None = None,
    eval_layout: Layout[R] | None = None,
    scorer: str = "auto",
) -> Splits[R]:
    """Rows with one value of `same`, by default their prompt, are never split."""
    key, skipped, held = same or prompt_of, 0, list[R]()
    with (faults := Faults()).caught():
        sources: Sequence[list[R]] = _load_each(
            data.train, layout, "train", seed, data.max_train, scorer
        )
    if data.eval:
        with faults.caught():
            loaded = load_eval(data.eval, eval_layout or layout, seed, data.max_eval, scorer)
            held, skipped = list(loaded), loaded.skipped
    faults.raise_any()
    # A reward model is often trained on the pairs of an earlier stage, and audited on these.
    if data.eval is None and (data.is_audited or isinstance(sources[0][0], Preference)):
        everything = [record for records in sources for record in records]
        of_pairs: bool = isinstance(everything[0], Preference)
        prompt: Callable[[R], str] | None = prompt_of if of_pairs else None
        _, held = hold_out(everything, data.max_eval or len(everything), seed, key, prompt)
        if not held and data.is_audited:
            cause = "has too few rows to set any aside"
            if of_pairs and len({prompt_of(record) for record in everything}) > 1:
                cause = (
                    "has no rows to set aside: too many open with the same user turn, and "
                    "dialogues that open alike are never split"
                )
            raise InputError(f"data.train {cause}. Give data.eval.")
        aside = {key(record) for record in held}
        if of_pairs:  # Each comparison of a prompt tells something new.
            held = sample([r for r in everything if key(r) in aside], data.max_eval, seed)
        sources = [[r for r in records if key(r) not in aside] for records in sources]
    train = weighted(data.train, sources, seed, "data.train")
    splits = Splits(sample(train, data.max_train, seed), held, skipped)
    recorded.verify("data.train", lambda: digest(splits.train))
    recorded.verify("data.eval", lambda: digest(splits.eval))
    return splits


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
    sources: Sequence[Source], layout: Layout[R], seed: int, limit: int | None, scorer: str = "auto"
) -> Records[R]:
    loaded = _load_each(sources, layout, "eval", seed, limit, scorer)
    every = [record for records in loaded for record in records]
    return Records(every, sum(records.skipped for records in loaded)).sample(limit, seed)


def load_responses(source: Source, scorer: str = "auto") -> Records[Response]:
    parser, responses = Parser(source, scorer=scorer), list[Response]()
    places, bare, own_golds = list[str](), list[int](), dict[str, bool]()
    layout: Layout[Response] = read_responses
    for fields, response in parser.read(rows_at(source, "eval", 0, None), layout):
        bare += [len(responses)] * has_bare_confidence(fields, response)
        if (is_own := is_own_gold(fields, response)) is not None:
            own_golds[fields.row.place] = is_own or own_golds.get(fields.row.place, False)
        responses.append(response)
        places.append(fields.row.place)
    parser.conclude()
    # A row whose responses all differ from the gold's source shows that those are references.
    if own_golds and all(own_golds.values()):
        raise InputError(
            f"{next(iter(own_golds))}: no gold, but for the response's own answer. "
            f"{fields.how_to_choose('gold', 'NAME')} An empty name suits a scorer that needs none."
        )
    with_one_scale(responses, bare, source.path)
    check_samples(responses, places)
    return Records(responses, parser.bad)


def load_preferences(source: Source) -> Records[Preference]:
    reader = PreferenceReader()
    records: Records[Preference] = _load(source, reader, "eval")
    reader.warn()
    return records


def load_training(source: Source, layout: Layout[T], seed: int, scorer: str = "auto") -> list[T]:
    return _load(source, layout, "train", seed, scorer=scorer)


def load_all(
    sources: Sequence[Source], limit: int, layout: Layout[R], seed: int, scorer: str = "auto"
) -> list[R]:
    """Every training row once. `limit` is only how many a generated source makes."""
    loaded = _load_each(sources, layout, "train", seed, limit, scorer)
    return [record for records in loaded for record in records]


def prompt_of(record: Problem | Conversation | Choices | Preference) -> str:
    """What makes two rows the same problem: all that the model is shown."""
    prompt = (record if isinstance(record, Problem) else record.last_question()).prompt
    return json.dumps(prompt) + str(record.columns.get(ENVIRONMENT_ROW, ""))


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
    items: Sequence[T],
    limit: int,
    seed: int,
    key: Callable[[T], object],
    prompt: Callable[[T], object] | None = None,
) -> tuple[list[T], list[T]]:
    """Set aside a tenth of the keys, at most `limit`. No copy of a held item stays behind.

    Give `prompt` if a key can have several. One that has far too many then gives way to another.
    """
    distinct = {key(item): item for item in items}
    count = min(limit, max(1, len(distinct) // 10), max(0, len(distinct) - 1))
    held = sample(list(distinct.values()), count, seed)
    if prompt and (large := _too_large(items, limit, key, prompt)):
        passed = large | {*map(key, held)}
        held = [item for item in held if key(item) not in large]
        held += sample([x for k, x in distinct.items() if k not in passed], count - len(held), seed)
    aside = {key(item) for item in held}
    return [item for item in items if key(item) not in aside], held


def _too_large(
    items: Sequence[T], limit: int, key: Callable[[T], object], prompt: Callable[[T], object]
) -> set[object]:
    """The keys whose prompts alone are far more than `limit`, or twice a tenth of all."""
    sizes = Counter(own for own, _ in {(key(item), prompt(item)) for item in items})
    near_limit = max(_LARGE_GROUP, 4 * limit, min(sizes.values(), default=0))
    most = max(_LONG_DIALOGUE, min(near_limit, sizes.total() // 5))
    return {own for own, size in sizes.items() if size > most}


def digest(records: Sequence[Problem | Conversation | Choices | Preference]) -> str:
    """Hash the records in use, so that a file may move or change its encoding."""
    total = hashlib.sha256()
    for record in records:
        total.update(json.dumps(vars(record), sort_keys=True, default=str).encode())
    return total.hexdigest()


def _load_each(
    sources: Sequence[Source],
    layout: Layout[R],
    split: Split,
    seed: int,
    limit: int | None,
    scorer: str,
) -> list[Records[R]]:
    loaded, names, faults = [], set[str](), Faults()
    for source in sources:
        read: Records[R] = Records([], 0)
        with faults.caught():
            read = _load(source, layout, split, seed, limit, scorer)
        records = _distinct_ids(read)
        if len(sources) > 1:
            name = source.name or source.path
            if name in names:
                raise InputError(f"data.{split} has {name!r} twice. Give each source its own name.")
            names.add(name)
            records = [
                replace(r, id=f"{name}/{r.id}", columns={**r.columns, SOURCE_COLUMN: name})
                for r in records
            ]
        loaded.append(Records(records, read.skipped))
    faults.raise_any()
    return loaded


def _distinct_ids(records: list[R]) -> list[R]:
    """Add the row number to ids that repeat: the audit pools responses by id."""
    if len({str(record.id) for record in records}) == len(records):
        return records
    return [replace(r, id=f"{r.id}#{number}") for number, r in enumerate(records, start=1)]


def _load(
    source: Source,
    layout: Layout[T],
    split: Split,
    seed: int = 0,
    limit: int | None = None,
    scorer: str = "auto",
) -> Records[T]:
    parser = Parser(source, scorer=scorer)
    records = [record for _, record in parser.read(rows_at(source, split, seed, limit), layout)]
    parser.conclude()
    return Records(records, parser.bad)
