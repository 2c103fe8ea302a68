"""A `method: refine` job. Where the paper has a setting, it is the default."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.config.job import Count, Endpoint, Settings
from refine_core.config.training import Grpo, Sft
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.grading.grader import Rules, check_rules


class Traces(Settings):
    source: Literal["teacher", "solutions"] | None = Field(
        default=None, description="By default `teacher` if the job has one, and else `solutions`."
    )
    problems: Count | None = Field(
        default=None,
        description="Problems to trace. By default, all that GRPO does not need fresh.",
    )
    max_tokens: Count = Field(default=33_792, description="Tokens of one try at solving a problem.")
    temperature: float | None = Field(
        default=None,
        ge=0,
        description="Of the teacher or the student; unset, the teacher's own or 0.6.",
    )
    hint_share: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="Problems that get a hint, or a remark that is none. `plain` has no such.",
    )
    numeric_only: bool = Field(
        default=True, description="teacher: keep golds that are short numbers."
    )
    block_tokens: Count = Field(default=1536, description="teacher: tokens of each other block.")
    alpha: float = Field(
        default=0.9, ge=0, le=1, description="teacher: weight of its scores' own spread."
    )
    label: Literal["pass_rate", "probability"] = Field(
        default="pass_rate", description="solutions: how the student's chance is measured."
    )
    samples: Count = Field(default=8, description="solutions: tries behind a pass rate.")
    batch_size: Count = Field(
        default=32, description="solutions: tries that the student writes at once."
    )


class TraceSft(Sft):
    learning_rate: float = Field(default=1e-5, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=64, description="Sequences in one step, over all ranks.")
    num_train_epochs: float = Field(default=2, gt=0, description="Passes over the data.")
    warmup_steps: float = Field(
        default=0.03, ge=0, description="Steps, or below 1 their share of the run."
    )
    max_length: Count = Field(default=20_480, description="Tokens of a sequence, prompt included.")
    overlong: Literal["drop"] = Field(
        default="drop", description="A cut trace would lose its score."
    )


class Warmup(TraceSft):
    problems: Count | None = Field(
        default=None, description="By default, a quarter of those to trace."
    )


class TraceGrpo(Grpo):
    batch_size: Count = Field(default=8, description="Completions in one step, over all ranks.")
    max_completion_length: Count = Field(default=20_480, description="Tokens of a completion.")
    temperature: float = Field(
        default=0.6, gt=0, description="Of sampling, and of the trained policy."
    )
    require_signal: bool = Field(
        default=False, description="Off, since the model of the stages before is worth its audit."
    )
    problems: Count = Field(
        default=2000, description="Problems to train on, hard and fresh together."
    )
    hard_share: float = Field(
        default=0.7, ge=0, le=1, description="Their share that tracing found hard."
    )
    rules: Rules = Field(default="strict", description="`upstream` pays the authors' own reward.")

    @property
    def hard_problems(self) -> int:
        return round(self.problems * self.hard_share)


class RefineJob(AuditedJob):
    variant: Literal["full", "plain"] = Field(
        default="full",
        description="`plain` is the paper's baseline: ordinary traces, accuracy as reward.",
    )
    teacher: Endpoint | None = None
    traces: Traces = Traces()
    warmup: Warmup = Warmup()
    sft: TraceSft = TraceSft()
    grpo: TraceGrpo = TraceGrpo()

    @property
    def uses_teacher(self) -> bool:
        return self.teacher is not None and self.traces.source != "solutions"

    @property
    def earlier_models(self) -> Sequence[str]:
        return ["sft"] if self.uses_teacher else ["warmup", "sft"]

    @property
    def six_blocks(self) -> bool:
        return self.variant == "full"

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.traces.source == "teacher" and self.teacher is None:
            raise ValueError(
                "traces.source is `teacher`, but the job has none. "
                "Add `teacher: {model: NAME}`, with a `url` if it is served."
            )
        if self.scorer == CODE_SCORER:
            raise ValueError(
                "The method `refine` learns traces that end in a gold answer, which the scorer "
                "`code` does not read. Use `method: grpo`, or another scorer."
            )
        check_rules(self.scorer, self.grpo.rules)
        return self
