"""A job with `stages`. Its class has a section for each entry, under that entry's name."""

from collections.abc import Iterable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    create_model,
    field_validator,
    model_serializer,
    model_validator,
)

from refine_core.audit.job import AuditedJob
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import figures_of
from refine_core.config.job import Job, Settings, Sources, Text
from refine_core.config.sections import sections_of
from refine_core.errors import suggest
from refine_core.methods.base import Composite
from refine_core.methods.pipeline.entries import Entry, Heading, PipelineData, entry_class
from refine_core.methods.pipeline.links import Link, with_stage_models
from refine_core.methods.registry import PIPELINE, all_methods
from refine_core.models.names import STAGE
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.stages import implicit_reward, objectives

MOST_STAGES = 32


class Outline(Settings):
    stages: list[Heading] = Field(
        min_length=1, max_length=MOST_STAGES, description="What to train, in order."
    )

    @field_validator("stages")
    @classmethod
    def _require_own_names(cls, stages: list[Heading]) -> list[Heading]:
        """Some file systems take no account of case."""
        names = [each.name.lower() for each in stages]
        for name in (each.name for each in stages):
            if names.count(name.lower()) > 1:
                raise ValueError(f"two stages are named {name!r}. Give each its own `name`.")
            is_taken = name.lower() in ("base", *PipelineJob.model_fields) or name[:6] == "model_"
            if is_taken or hasattr(PipelineJob, name):
                raise ValueError(f"the name {name!r} has another meaning in a job. Pick another.")
        return stages


class PipelineJob(Outline, AuditedJob):
    method: Text = Field(default=PIPELINE, description="A job with `stages` needs none.")
    data: PipelineData = PipelineData()

    metrics: ClassVar = {**objectives.REWARD, **objectives.LOSS, **implicit_reward.METRICS}

    @staticmethod
    def verdict(report: Report) -> Iterable[str]:
        has_pairs = "preference_accuracy" in figures_of(report)
        return implicit_reward.verdict(report) if has_pairs else ()

    @model_serializer(mode="wrap")
    def _list_the_entries(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return self.listed(handler(self))

    def listed(self, sections: dict[str, Any]) -> dict[str, Any]:
        """From values with a section for each entry, to those of a job file."""
        names = [each.name for each in self.stages]
        if "stages" not in sections:
            return sections
        others = {key: value for key, value in sections.items() if key not in [*names, "stages"]}
        return others | {"stages": [sections[name] for name in names]}

    @property
    def entries(self) -> list[Entry]:
        return [getattr(self, each.name) for each in self.stages]

    def given_models(self) -> dict[str, str]:
        named = (each for each in self.entries if each.model and not each.model.startswith(STAGE))
        own = {f"{x.name}.base": str(x.model) for x in named if x.model != self.model}
        return super().given_models() | own

    def template_of(self, model: str) -> str | None:
        own = (each.chat_template for each in self.entries if each.model == model)
        return next(filter(None, own), super().template_of(model))

    def links(self) -> list[Link]:
        links, last, given = list[Link](), "base", self.given_models()
        origins = {name: (model, self.template_of(model)) for name, model in given.items()}
        for entry in self.entries:
            _check_references(entry, links)
            if f"{entry.name}.base" in given:
                start = f"{entry.name}.base"
            elif entry.model:
                start = entry.model.removeprefix(STAGE) if entry.model != self.model else "base"
            else:
                start = last
            before = next((each for each in links if each.name == start), None)
            links.append(
                link := Link(entry, start, before, self._job_of(entry, start), {**origins})
            )
            origins |= dict.fromkeys(link.names.values(), origins[start])
            last = entry.name if link.is_policy else last
        return links

    def _job_of(self, entry: Entry, start: str) -> AuditedJob:
        if not (entry.has_own_rows or self.data.train):
            raise ValueError(f"the stage {entry.name} has no data. Add `data: FILE` to it.")
        job = entry.method.job.attempt(Link.values(self, entry, start))
        if isinstance(job, list):
            raise ValueError(f"in the stage {entry.name}, {job[0].message}")
        return job  # type: ignore[no-any-return]

    def stand_in(self, links: Sequence[Link]) -> Self:
        """Before any stage has run, the given model that the final one descends from is audited."""
        origins = {**links[0].origins} | {link.name: link.origins[link.start] for link in links}
        model, template = origins[[*self.starts][-1]]
        job = with_stage_models(self, lambda stage: origins[stage][0])
        return job.model_copy(update={"model": model, "chat_template": template})

    @property
    def starts(self) -> dict[str, str]:
        """By each stage that makes a policy, the model that it starts from. The last is final."""
        return {link.name: link.start for link in self.links() if link.is_policy}

    @property
    def earlier_models(self) -> Sequence[str]:
        known = dict.fromkeys(name for pair in self.starts.items() for name in pair[::-1])
        return [name for name in known if name != "base"][:-1]

    def compared(self, audited: Sequence[str], stages: Sequence[str]) -> list[tuple[str, str]]:
        """Each model with the nearest audited one that it descends from."""
        found = []
        for name in (name for name in self.starts if name in audited):
            before = self.starts.get(name)
            while before and before not in audited:
                before = self.starts.get(before)
            found += [(before, name)] if before else []
        return found

    @model_validator(mode="after")
    def _require_one_template_for_a_model(self) -> Self:
        named = [(each.model, each.chat_template) for each in self.entries]
        for entry in (each for each in self.entries if each.model):
            others = [
                x for name, x in [(self.model, self.chat_template), *named] if name == entry.model
            ]
            if entry.chat_template and {*others[:1], *filter(None, others)} != {
                entry.chat_template
            }:
                raise ValueError(
                    f"the stage {entry.name} gives {entry.model} another chat_template than it "
                    "has where it is first named. Give the template there."
                )
        return self

    @model_validator(mode="after")
    def _audit_every_policy(self) -> Self:
        if not self.starts:
            raise ValueError(
                "no stage makes a model that answers, so there is none to audit. Add one, or run "
                "each stage as a job of its own."
            )
        if not (self.data.eval or not all(entry.has_own_rows for entry in self.entries)):
            raise ValueError(
                "all stages are audited on one set of rows that none trains on. Add "
                "`data: {eval: FILE}` to the job."
            )
        if self.data.train and all(entry.has_own_rows for entry in self.entries):
            raise ValueError("no stage reads data.train, as each has its own data. Remove it.")
        if self.data.max_train and not self.data.train:
            raise ValueError(
                "max_train limits the job's own data.train. Give it to a stage, as in "
                "`data: {train: FILE, max_train: 100}`."
            )
        if "baselines" in self.audit.model_fields_set:
            return self
        used = ["base"] * ("base" in self.starts.values())
        audit = self.audit.model_copy(update={"baselines": [*used, *self.earlier_models]})
        return self.model_copy(update={"audit": audit})


def _check_references(entry: Entry, earlier: Sequence[Link]) -> None:
    """Each `stage:NAME` must be an earlier stage, with a model of the kind that is needed there."""
    answers = {"base": True} | {link.name: link.entry.method.is_policy for link in earlier}
    if entry.model in answers:
        raise ValueError(
            f"in the stage {entry.name}, write `model: {STAGE}{entry.model}` for that stage's "
            f"model, or ./{entry.model} for a folder."
        )
    for key, section in sections_of(entry, entry.name):
        model, is_reward = str(dict(section).get("model")), isinstance(section, RewardSpec)
        meant = (str(dict(section).get("function")).removeprefix(STAGE), model)
        if is_reward and (stage := next((x for x in meant if answers.get(x) is False), None)):
            raise ValueError(
                f'in {key}, write {{model: "{STAGE}{stage}"}} for that stage\'s model.'
            )
        if (name := model.removeprefix(STAGE)) == model or dict(section).get("url"):
            continue
        place = f"in {key}, {model}"
        if name not in answers:
            raise ValueError(f"{place} is no earlier stage. {suggest(name, answers)}")
        if is_reward and answers[name]:
            raise ValueError(f"{place} writes answers, and scores none. Name a reward model.")
        if not (is_reward or answers[name] or (section is entry and not entry.method.is_policy)):
            raise ValueError(f"{place} scores answers, and writes none. Name another stage.")


def job_class(values: dict[str, Any]) -> type[Job]:
    """If the list is not sound, the class that says why."""
    outline = Outline.attempt({"stages": values.get("stages")})
    if isinstance(outline, list):
        return PipelineJob
    return _job_class(tuple((each.name, entry_class(each.kind)) for each in outline.stages))


@cache
def _job_class(entries: tuple[tuple[str, type[Entry]], ...]) -> type[Job]:
    def with_sections(cls: type[Job], values: Any) -> Any:
        return values | {entry["name"]: entry for entry in values["stages"]}

    fields: dict[str, Any] = {name: (kind, ...) for name, kind in entries}
    split: Any = model_validator(mode="before")(classmethod(with_sections))  # type: ignore[arg-type]
    return create_model(
        "Pipeline", __base__=PipelineJob, __validators__={"_split": split}, **fields
    )


def schema_class() -> type[Job]:
    """For editors: each entry as a file may have it."""
    kinds = []
    for kind, method in all_methods(lambda _: None).items():
        if isinstance(method, Composite) or isinstance(
            Heading.attempt({"name": "a", "kind": kind}), list
        ):
            continue
        entry = entry_class(kind)
        known = entry.model_fields
        fields: dict[str, Any] = {
            "name": (str, Field(default=kind, description=known["name"].description)),
            "kind": (Literal[kind], known["kind"]),
            "data": (PipelineData | Sources | None, known["data"]),
        }
        if entry.section:
            fields[entry.section] = (method.job.model_fields[entry.section].annotation, None)
        kinds.append(create_model(f"{kind}_stage", __base__=entry, **fields))
    stages: Any = Annotated[list[reduce(or_, kinds)], PipelineJob.model_fields["stages"]]  # type: ignore[misc]
    return create_model("Pipeline", __base__=PipelineJob, stages=(stages, ...))
