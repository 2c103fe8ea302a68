"""An entry of `stages`: the keys of one method's job that are not the whole pipeline's."""

import re
from functools import cache
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, ConfigDict, Field, create_model, model_validator

from refine_core.config.job import CODE, MODEL, Data, Job, ScorerName, Settings, Sources, Text
from refine_core.errors import InputError, excerpt
from refine_core.methods.base import Composite, Method
from refine_core.methods.registry import load_method, main_section
from refine_core.models.names import STAGE

_LONGEST_NAME = 40
# What a method's rules are tried with, before the pipeline's own keys are known to be sound.
_ANY_JOB = {"name": "any", "model": "any"}


def _check_name(name: str) -> str:
    if not re.fullmatch(f"[A-Za-z][A-Za-z0-9_]{{,{_LONGEST_NAME - 1}}}", name):
        raise ValueError(
            f"{excerpt(name)} cannot name a folder and a key. Start with a letter, and use at most "
            f"{_LONGEST_NAME} letters, digits and underscores, as in warm_up."
        )
    return name


def _check_kind(kind: str) -> str:
    if isinstance(method := load_method(kind), Composite):
        raise ValueError("a pipeline cannot hold another. List the stages of both in one.")
    section = main_section(method)
    inner = method.job.model_fields[section].annotation if section else Settings
    keys = [*Entry.model_fields, *getattr(inner, "model_fields", ()), *_other_keys(method)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"as a stage, {kind} would have the key {twice[0]!r} twice. Run it alone.")
    return kind


class Heading(Settings):
    """What must be sound before the other keys of an entry can be read."""

    model_config = ConfigDict(extra="ignore")

    name: Annotated[str, AfterValidator(_check_name)]
    kind: Annotated[str, AfterValidator(_check_kind)]


class PipelineData(Data):
    train: Sources | None = Field(  # type: ignore[assignment]
        default=None, description="In the job, for the stages that name none of their own."
    )


class TrainingData(Data):
    is_audited: ClassVar[bool] = False


class Entry(Settings):
    """Each kind adds the keys of its main section, and its job's other sections."""

    name: str = Field(default="", description="Of the stage and its folder; by default its kind.")
    kind: str = Field(description="Any method.")
    model: Annotated[Text | None, MODEL] = Field(
        default=None, description="What it starts from, such as stage:NAME; else the last policy."
    )
    chat_template: Text | None = Field(default=None, description="For a `model` that is no stage.")
    data: PipelineData | None = Field(
        default=None, description="Its training sources, or a whole `data` section; else the job's."
    )
    scorer: Annotated[ScorerName | None, CODE] = Field(
        default=None, description="For its own data; else the job's."
    )

    method: ClassVar[Method[Any]]
    section: ClassVar[str | None]
    """The one whose keys are written directly in the entry."""
    section_keys: ClassVar[tuple[str, ...]]

    @model_validator(mode="before")
    @classmethod
    def _complete_as_its_job_would(cls, values: Any) -> Any:
        """One section may take its defaults from another, and is then stored with them."""
        if not isinstance(values, dict):
            return values
        given = {key: value for key, value in values.items() if value is not None or key != "audit"}
        data = own if isinstance(own := given.get("data"), dict) else {}
        is_asked = data.get("eval") or data.get("max_eval") or given.get("judge")
        if cls.method.needs_own_audit or is_asked:
            given = {"audit": {}} | given
        data = data | {"train": data.get("train") or "any"}
        job = cls.method.job.attempt(_ANY_JOB | cls.as_job(given) | {"data": data})
        if not isinstance(job, Job):
            return given
        others = (key for key in _other_keys(cls.method) if key != "audit" or key in given)
        return given | {key: getattr(job, key) for key in others if key in job.model_fields_set}

    @model_validator(mode="after")
    def _require_a_model_for_the_template(self) -> Self:
        if self.chat_template and (self.model or STAGE).startswith(STAGE):
            raise ValueError(
                "chat_template is for a `model` that is no stage, as a stage's model has its own. "
                "Give it to the whole job."
            )
        return self

    @classmethod
    def as_job(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The keys as a job of its method has them."""
        own = (key for key in ("scorer", *_other_keys(cls.method)) if key in given)
        values = {key: given[key] for key in own if given[key] is not None}
        if cls.section:
            values[cls.section] = {key: given[key] for key in cls.section_keys if key in given}
        return values | {"method": given.get("kind")}

    @property
    def has_own_rows(self) -> bool:
        return bool(self.data and self.data.train)

    @property
    def is_audited(self) -> bool:
        return dict(self)["audit"] is not None


def _other_keys(method: Method[Any]) -> list[str]:
    shared = {*Job.model_fields, main_section(method)}
    return [key for key in method.job.model_fields if key not in shared]


def entry_class(kind: str) -> type[Entry]:
    return _entry_class(kind, load_method(kind))


@cache
def _entry_class(kind: str, method: Method[Any]) -> type[Entry]:
    """It is a subclass of the main section, so all that looks for such sections finds it."""
    known, section = method.job.model_fields, main_section(method)
    inner: Any = known[section].annotation if section else None
    fields: dict[str, Any] = {
        key: (known[key].annotation, known[key]) for key in _other_keys(method)
    }
    about = "Also audit this stage as its method does, before the next one starts."
    fields["audit"] = (fields["audit"][0] | None, Field(default=None, description=about))
    # Pydantic lists the fields of the last base first.
    bases = (inner, Entry) if inner else (Entry,)
    made: type[Entry] = create_model(f"{kind} stage", __base__=bases, **fields)
    made.method, made.section = method, section
    made.section_keys = tuple(inner.model_fields if inner else ())
    return made
