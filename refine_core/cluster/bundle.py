"""A job's files on this machine, and where its pods will find them."""

import hashlib
import os
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from refine_core.config.job import CODE, MODEL, Endpoint, Job, Settings, Source
from refine_core.config.training import Lora
from refine_core.errors import InputError
from refine_core.methods.pipeline.entries import Entry
from refine_core.methods.pipeline.settings import PipelineJob
from refine_core.models.adapters import require_reachable_base
from refine_core.models.names import STAGE
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.storage.files import sha256
from refine_core.storage.transfer import walk
from refine_core.training.backends.zero_config import PRESETS
from refine_core.user_code.functions import (
    code_file,
    code_folder,
    imported_files,
    is_own,
    load_named,
    name_of,
)


class Bundle:
    """Data and models go to the store, at addresses that follow from their content.

    Code and settings go into the pods' working folder, under their own paths where possible.
    A path that is not on this machine stays as it is, since it may be on a volume.
    """

    def __init__(self, job: Job, uploads: str, imports: bool) -> None:
        """With `imports`, the user's code is loaded, which may show further imports."""
        self._root, self._imports = uploads, imports
        self.uploads: dict[str, str] = {}
        """The address of each local path."""
        self.files: dict[str, str] = {}
        """Text by its path in the pod."""
        self.job: dict[str, Any] = self._moved(job, type(job))

    def add_file(self, location: str | Path, place: Path | None = None) -> str:
        path = Path(location).expanduser()
        place = place or _place_of(path)
        try:
            text = path.read_bytes().decode()
        except (OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise InputError(f"Cannot send {path} with the job: {cause}.") from None
        if self.files.setdefault(place.as_posix(), text) != text:
            raise InputError(f"Two of the job's files would both be {place}. Rename one.")
        return place.as_posix()

    def _moved(self, value: Any, job: type[Job]) -> Any:
        """`job` is of the method that `value` belongs to, whose sections a `model` may name."""
        if isinstance(value, list):
            moved = [self._moved(item, job) for item in value]
            for item, values in zip(value, moved, strict=True):
                # One of several sources is known by its path, unless it has a name.
                if isinstance(item, Source) and len(value) > 1 and not item.name:
                    values["name"] = item.path
            return moved
        if not isinstance(value, Settings):
            return value
        job, keys = value.method.job if isinstance(value, Entry) else job, value.model_fields_set
        values = {key: self._moved(each, job) for key, each in value if key in keys}
        if isinstance(value, Source):
            values["path"] = self._source(value.path)
        elif isinstance(value, RewardSpec):
            if value.model:
                values["model"] = self._model(value.model)
            elif value.function and is_own(value.function):
                values["function"] = self._code(value.function, "reward")
        elif isinstance(value, Job) or (isinstance(value, Endpoint) and not value.url):
            values["model"] = self._model(value.model)
        for key, given in values.items():
            marks = _marks_of(type(value).model_fields[key])
            if CODE in marks and isinstance(given, list):
                what = key.removesuffix("s")
                values[key] = [self._code(spec, what) if is_own(spec) else spec for spec in given]
            elif CODE in marks and is_own(given or ""):
                values[key] = self._code(given, key)
            elif MODEL in marks and given:
                if isinstance(value, Lora):  # Its base is the stage's own model.
                    values[key] = self._upload(given)
                elif isinstance(value, Entry) or given not in job.model_fields:  # Else, a stage.
                    values[key] = self._model(given)
        for key, names in (("chat_template", ["chatml"]), ("deepspeed", PRESETS)):
            if (given := values.get(key)) and given not in names and _is_here(given):
                values[key] = self.add_file(given)
        return value.listed(values) if isinstance(value, PipelineJob) else values

    def _source(self, location: str) -> str:
        if location.startswith("hf://") and _is_here(location[5:].partition(":")[0]):
            raise InputError(
                f"{location} is a folder on this machine. Name its data file, which is uploaded."
            )
        return self._upload(location)

    def _model(self, location: str) -> str:
        if location.startswith(STAGE) or not _is_here(location):
            return location
        require_reachable_base(location)
        return self._upload(location)

    def _upload(self, location: str) -> str:
        if not _is_here(location):
            return location
        path = Path(location).expanduser().absolute()
        files = [*walk(path)] if path.is_dir() else [path]
        listing = "".join(f"{file.relative_to(path)} {sha256(file)}\n" for file in files)
        digest = hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]
        self.uploads[location] = (
            f"{self._root}/{digest}/{path.resolve().name if path.is_dir() else path.name}"
        )
        return self.uploads[location]

    def _code(self, spec: str, what: str) -> str:
        file = code_file(spec)
        folder, place = code_folder(spec), _place_of(file).parent if file else Path()
        if self._imports:
            load_named(spec, what)
        for path in imported_files(spec).values():
            if path.is_relative_to(folder):
                self.add_file(path, place / path.relative_to(folder))
        return f"{self.add_file(file)}:{name_of(spec)}" if file and file.is_file() else spec


def _marks_of(field: FieldInfo) -> list[object]:
    """Pydantic leaves those of `Marked | None` in the union."""
    inner = (getattr(each, "__metadata__", ()) for each in get_args(field.annotation))
    return [*field.metadata, *(mark for own in inner for mark in own)]


def _is_here(location: str) -> bool:
    return os.path.exists(os.path.expanduser(location))  # noqa: PTH110, PTH111


def _place_of(path: Path) -> Path:
    inside = Path(os.path.relpath(path))
    return Path("outside", path.name) if inside.parts[0] == ".." else inside
