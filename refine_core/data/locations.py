"""The rows at a source's path: in a file, a folder, the hub or a built-in data set."""

import difflib
import random
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from refine_core.config.job import GYM, Source
from refine_core.data.formats.readers import file_rows
from refine_core.data.formats.rows import Origin, Row, numbered
from refine_core.data.gym.source import gym_rows
from refine_core.data.remarks import remark
from refine_core.data.synthetic import arithmetic, calculator, extremes, flaws, stories
from refine_core.errors import InputError, TransientError, suggest
from refine_core.storage.from_python import key_of_rows
from refine_core.storage.hub import patiently
from refine_core.storage.mirror import is_s3, local_path
from refine_core.storage.store import files_in

Split = arithmetic.Split


def _seeds(split: Split, count: int, seed: int) -> list[dict[str, Any]]:
    """Rows without a prompt, for an environment that makes its own tasks."""
    numbers = random.Random(f"{split}:{seed}").sample(range(split == "eval", 2**31, 2), count)
    return [{"id": f"{split}-{i}", "seed": number} for i, number in enumerate(numbers, start=1)]


_BUILTIN = {
    "arithmetic": arithmetic.word_problems,
    "calculations": calculator.demonstrations,
    "choices": arithmetic.choice_problems,
    "extremes": extremes.extreme_problems,
    "large_numbers": calculator.problems,
    "pairs": flaws.pair_problems,
    "seeds": _seeds,
    "steps": stories.step_problems,
}
_BUILTIN_ROWS = {"train": 2000, "eval": 400}
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|xlsx|parquet|eval)(\.gz)?$")
_NO_DATA = re.compile(r"(^|/)(\.|~\$|readme|licen[cs]e|dataset_infos?\.json)")
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "test": {"test", "testing"},
    "validation": {"dev", "val", "valid", "validation", "eval"},
}
_WANTED = {
    "train": ["train"],
    "eval": ["test", "validation"],
    None: ["train", "test", "validation"],
}
_HUB_NAME = re.compile(r"(\w[\w-]*)/\w[\w.-]*(?::[^:]*){0,2}")


def is_generated(source: Source) -> bool:
    """Whether it makes as many rows as are asked for."""
    return source.path.startswith(("builtin:", GYM))


def rows_at(source: Source, split: Split | None, seed: int, limit: int | None) -> Iterator[Row]:
    """`split` chooses among a folder's or a data set's parts, where the user has not."""
    location = source.path
    if location.startswith("builtin:"):
        if (name := location.removeprefix("builtin:")) not in _BUILTIN:
            raise InputError(f"There is no built-in data set {name!r}. {suggest(name, _BUILTIN)}")
        count = min(limit or _BUILTIN_ROWS[split or "train"], arithmetic.MOST_PROBLEMS)
        made = _BUILTIN[name](split or "train", count, seed)
        return numbered(made, Origin(location, source, ["built in"]))
    if location.startswith(GYM):
        return gym_rows(source, split or "train", limit or _BUILTIN_ROWS[split or "train"], seed)
    if location.startswith("hf://") or _is_hub_name(location):
        return _hub_rows(source, split)
    if "\0" in location or ("://" in location and not is_s3(location)):
        raise InputError(
            f"Cannot read {location}. Give a file, a folder, s3://BUCKET/KEY, hf://NAME, "
            f"builtin:NAME or {GYM}TASK."
        )
    if (path := local_path(location)).is_dir():
        return _folder_rows(path, source, split)
    if not path.exists():
        raise InputError(f"Cannot read {location}: there is no such file. {_nearest(path)}")
    if key := key_of_rows(location):
        return _given_rows(path, Origin(key, source))
    return file_rows(path, Origin(location, source))


def _given_rows(path: Path, origin: Origin) -> Iterator[Row]:
    """Whoever gave rows from Python knows their key and their number, and not their file."""
    for number, row in enumerate(file_rows(path, origin), start=1):
        yield replace(row, place=f"{origin.name}, row {number}")


def _nearest(path: Path) -> str:
    beside = [each.name for each in path.parent.glob("*")]
    if close := difflib.get_close_matches(path.name, beside, n=1, cutoff=0.7):
        return f"Did you mean {str(path.with_name(close[0]))!r}?"
    return "Check the path." + ("" if path.is_absolute() else f" It starts at {Path.cwd()}.")


def _is_hub_name(location: str) -> bool:
    """As `owner/name`, if that cannot be a mistyped path."""
    found = _HUB_NAME.fullmatch(location)
    return bool(found and not Path(found[1]).exists() and not _DATA_FILE.search(location.lower()))


def _folder_rows(folder: Path, source: Source, split: Split | None) -> Iterator[Row]:
    if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
        yield from _hub_rows(source, split, folder)
        return
    every = [path.relative_to(folder).as_posix() for path in files_in(folder)]
    names = [n for n in every if _DATA_FILE.search(n.lower()) and not _NO_DATA.search(n.lower())]
    if not names:
        raise InputError(f"The folder {source.path} has no data file. Name the file itself.")
    chosen = _of_split(names, source.path, split)
    if others := [name for name in names if name not in chosen]:
        remark(f"{source.path}: {_listed(chosen)} is read, and not {_listed(others)}.")
    for name in chosen:
        yield from file_rows(folder / name, Origin(f"{source.path.rstrip('/')}/{name}", source))


def _of_split(names: list[str], folder: str, split: Split | None) -> list[str]:
    parts = {part: [name for name in names if _split_of(name) == part] for part in _SPLIT_WORDS}
    if not any(parts.values()):
        return names
    if chosen := next(filter(None, map(parts.get, _WANTED[split])), None):
        return chosen
    raise InputError(
        f"The folder {folder} has {_listed(names)}, but no file for {_WANTED[split][0]}ing. "
        "Name the file itself."
    )


def _split_of(name: str) -> str | None:
    """By the first part of its path that names just one, as `train_test_split` does not."""
    for part in name.lower().split("/"):
        words = set(re.findall("[a-z]+", part))
        if len(named := [split for split, own in _SPLIT_WORDS.items() if own & words]) == 1:
            return named[0]
    return None


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _hub_rows(source: Source, split: Split | None, saved: Path | None = None) -> Iterator[Row]:
    """`saved` is a folder that `save_to_disk` wrote."""
    import datasets

    location, default = source.path, _WANTED[split][0]
    name, config, part = [*location.removeprefix("hf://").split(":", 2), "", ""][:3]
    datasets.disable_progress_bars()
    try:
        if saved:
            rows = datasets.load_from_disk(str(saved))
            if isinstance(rows, dict):
                rows = rows[next((each for each in _WANTED[split] if each in rows), default)]
        else:
            # The hub's own addresses begin with hf://datasets/.
            where = re.sub(r"^datasets/(?=[^/]+/[^/]+$)", "", name)
            where = str(Path(where).expanduser())
            load = partial(datasets.load_dataset, where, config or None, split=part or default)
            rows = patiently(f"the data set {location}", load)
    except TransientError:
        raise
    except Exception as error:  # The library has no common base class for its errors.
        raise InputError(
            f"Cannot load {location} as a Hugging Face data set: {error}\nCheck the path or the "
            "name (hf://NAME[:CONFIG[:SPLIT]]), the network, and HF_TOKEN if it is gated."
        ) from None
    return numbered(rows, Origin(location, source, ["a Hugging Face data set"]))
