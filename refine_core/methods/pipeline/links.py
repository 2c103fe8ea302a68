"""An entry as a job of its own method, whose stages and keys the pipeline renames."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from refine_core.audit.job import AuditedJob
from refine_core.config.job import Data, Job, Settings
from refine_core.config.sections import keys_of
from refine_core.context import Context, Summary
from refine_core.data.overlap import Asked, seen_in_training
from refine_core.data.records import Preference
from refine_core.data.remarks import keeping_remarks, remark
from refine_core.data.sources import Splits, prompt_of
from refine_core.errors import Faults, InputError
from refine_core.methods.base import Part
from refine_core.methods.pipeline.entries import Entry, TrainingData
from refine_core.methods.registry import model_stage, stages_of
from refine_core.models.names import STAGE, StageModel, folder_digest
from refine_core.stages.base import Inputs, Stage
from refine_core.storage import recorded
from refine_core.storage.mirror import is_s3

T = TypeVar("T")
MOST_SET_ASIDE = 1000
_OWN_KEYS = {"method", "model", "chat_template", "data", "scorer"}
_SHARED = [key for key in Job.model_fields if key not in _OWN_KEYS]
_DOTTED = re.compile(r"(?<![\w./'\"-])[a-z_]+(\.[a-z_]+)+")


def with_stage_models(value: T, model_of: Callable[[str], str]) -> T:
    """Return a copy of settings in which each `model: stage:NAME` is `model_of(NAME)`."""
    found: Any = value
    if isinstance(value, list):
        found = [with_stage_models(each, model_of) for each in value]
    elif isinstance(value, Settings):
        fields = {key: with_stage_models(each, model_of) for key, each in value}
        # An entry's own says which stage it follows, and is replaced in its job.
        if str(fields.get("model")).startswith(STAGE) and not isinstance(value, Entry):
            fields["model"] = StageModel(model_of(fields["model"].removeprefix(STAGE)))
        found = value.model_copy(update={k: x for k, x in fields.items() if x != getattr(value, k)})
    return found  # type: ignore[no-any-return]


def _data_of(entry: Entry, shared: Data) -> Data:
    own = {key: value for key, value in entry.data or () if value is not None}
    if not (entry.has_own_rows or shared.eval):  # The last audit takes what these set aside.
        return Data(**dict(shared) | own)
    values = own if entry.has_own_rows else dict(shared) | own
    if not (entry.is_audited and values.get("eval")):
        values |= {"eval": None, "max_eval": own.get("max_eval", MOST_SET_ASIDE)}
    return (Data if entry.is_audited else TrainingData)(**values)


@dataclass(frozen=True)
class Link:
    entry: Entry
    start: str
    """The stage whose model it starts from, or one of the pipeline's `given_models`."""
    before: "Link | None"
    """That stage's."""
    job: AuditedJob
    """As `stage:NAME` was written."""
    origins: Mapping[str, tuple[str, str | None]]
    """By each model that it could name, the given one that this descends from, and its template."""

    @staticmethod
    def values(pipeline: Job, entry: Entry, start: str) -> dict[str, Any]:
        """The keys of its job."""
        given = {key: getattr(entry, key) for key in entry.model_fields_set}
        shared = {key: getattr(pipeline, key) for key in _SHARED}
        model = pipeline.given_models().get(start, STAGE + start)
        shared |= {"model": model, "chat_template": pipeline.template_of(model)}
        # A method that audits in a way of its own takes no scorer.
        shared |= {} if entry.method.needs_own_audit else {"scorer": pipeline.scorer}
        return shared | entry.as_job(given) | {"data": _data_of(entry, pipeline.data)}

    @property
    def name(self) -> str:
        return self.entry.name

    @cached_property
    def stand_in(self) -> AuditedJob:
        """Its job before any stage has run. A given model stands for those that descend from it."""
        job = with_stage_models(self.job, lambda stage: self.origins[stage][0])
        return job.model_copy(update={"chat_template": self.origins[self.start][1]})

    @cached_property
    def inner(self) -> dict[str, Stage[Any]]:
        """The stages of the stand-in, with its audit, by their own names."""
        return {stage.name: stage for stage in stages_of(self.stand_in)}

    @cached_property
    def names(self) -> dict[str, str]:
        """What the run calls each of them."""
        last = model_stage(self.stand_in)
        names = {name: self.name if name == last else f"{self.name}.{name}" for name in self.inner}
        return {own: name for own, name in names.items() if own != "audit" or self.entry.is_audited}

    @property
    def is_policy(self) -> bool:
        method = self.entry.method
        return method.is_policy and method.model_stage in (None, *self.inner)

    def key(self, own: str) -> str:
        """The pipeline's name for a key of its job."""
        first, dot, rest = own.partition(".")
        if first in _SHARED:
            return own
        return self.name + dot + rest if first == self.entry.section else f"{self.name}.{own}"

    def reworded(self, message: str) -> str:
        """A message about its job, as one about this entry."""
        known = {*keys_of(type(self.job))}
        first, colon, rest = message.partition(": ")
        rest = _DOTTED.sub(lambda x: self.key(x[0]) if x[0] in known else x[0], rest)
        if first in self.names or first in known:
            return (self.names.get(first) or self.key(first)) + colon + rest
        first = _DOTTED.sub(lambda x: self.key(x[0]) if x[0] in known else x[0], first)
        return f"{self.name}: " * (not first.startswith(f"{self.name}.")) + first + colon + rest

    @property
    def part(self) -> Part:
        stages = {name: self.inner[own] for own, name in self.names.items()}
        return Part(self.stand_in, stages, self.key, self.reworded)

    def context(self, outer: Context[Any]) -> Context[Any]:
        """What its stages get. They are built anew, for the models that earlier stages made."""
        job = with_stage_models(self.job, outer.model_of)
        stages, earlier = stages_of(job), self._trained_before
        return replace(outer, job=job, stages=stages, names=self.names, trained_before=earlier)

    @cached_property
    def splits(self) -> Splits[Any]:
        """Of its `data`, if its method reads that as ours do."""
        with self.renamed():
            every = (stage.inputs().splits for stage in self.inner.values())
            return next(filter(None, every), Splits([], []))

    @cached_property
    def also_trained(self) -> Sequence[Asked]:
        """Its rows beside those of `data`."""
        own = self.inner["audit"].calibration
        with self.renamed():
            return own.known.also_trained() if own else ()

    def _trained_before(self) -> list[Asked]:
        last = self.before
        return [*last._trained_before(), *last.splits.train, *last.also_trained] if last else []

    @contextmanager
    def renamed(self) -> Iterator[None]:
        """For code that reads its data, whose faults and remarks are then the entry's."""
        faults = Faults()
        with keeping_remarks() as remarks, faults.caught(), recorded.renaming(self.key):
            yield
        for message in remarks:
            remark(self.reworded(message))
        faults.reworded(self.reworded).raise_any()

    def stages(self) -> list[Stage[Any]]:
        return [self._outer(self.inner[own]) for own in self.names]

    def _outer(self, stage: Stage[Any]) -> Stage[Any]:
        entry, rl = self.entry, stage.rl
        reads = [*stage.reads, "kind", *("model", "chat_template") * stage.uses_model]
        by_content = (*stage.by_content, "model", "chat_template", "data.train", "data.eval")
        shared = ["scorer"] * ("scorer" in reads and not entry.scorer)
        return replace(
            stage,
            name=self.names[stage.name],
            run=partial(self._run, stage.name),
            reads=(*self._keys(reads), *shared),
            inputs=partial(self._inputs, stage),
            by_content=self._keys(by_content),
            ignores=self._keys(stage.ignores),
            rl=rl and replace(rl, start=self.names.get(rl.start, self.start)),
            dry_run=None,
        )

    def _keys(self, keys: Sequence[str]) -> tuple[str, ...]:
        """The entry holds more than its main section, so that is named key by key."""
        section, found = self.entry.section, list[str]()
        for key in keys:
            found += [f"{key}.{x}" for x in self.entry.section_keys] if key == section else [key]
        return tuple(map(self.key, found))

    def _run(self, stage: str, outer: Context[Any]) -> Summary:
        context = self.context(outer)
        with recorded.renaming(self.key):
            return dict(next(each for each in context.stages if each.name == stage).run(context))

    def _inputs(self, stage: Stage[Any]) -> Inputs:
        model = self.entry.model
        is_first = stage.name == next(name for name, own in self.inner.items() if own.uses_model)
        is_hashed = model and is_first and not (model.startswith(STAGE) or is_s3(model))
        with self.renamed():
            found = stage.inputs()
            files = folder_digest(model) if model and is_hashed else None

        if found.splits and "data.train" in stage.reads:
            aside = 0 if self.job.data.eval else len(found.splits.eval)
            rows = {"data.train, set aside": aside} if aside else {}
            said = "a tenth, for an audit that has no data.eval" if aside else "none"
            found |= Inputs({"data.train (rows set aside)": said}, rows)
        if found.splits and stage.name == "audit":
            self._check_unseen(found.splits.eval)

        def outer(values: Mapping[str, T]) -> dict[str, T]:
            unused = () if self.entry.is_audited else ("data.eval",)
            return {self.key(key): x for key, x in values.items() if key not in unused}

        hashes = outer(found.hashes | ({"model": files} if files else {}))
        return replace(found, hashes=hashes, rows=outer(found.rows), graded=outer(found.graded))

    def _check_unseen(self, audited: Sequence[Asked]) -> None:
        """Which of two answers is better is still news to a model that has seen the prompt."""
        trained, name = self._trained_before(), self.name
        if isinstance(audited[0], Preference):
            known = {_comparison(row) for row in trained if isinstance(row, Preference)}
            count = sum(_comparison(row) in known for row in audited)
        else:
            count = sum(seen_in_training(audited, trained))
        said = f"{name}: earlier stages train on {count} of the {len(audited)} rows of its audit."
        if 2 * count > len(audited) and not self.job.data.eval:
            raise InputError(f"{said} Give it others, as `data: {{train: FILE, eval: FILE}}`.")
        if count:
            remark(said)


def _comparison(row: Any) -> tuple[str, frozenset[str]]:
    return prompt_of(row), frozenset(answer.text for answer in row.answers)
