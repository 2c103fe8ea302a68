"""The `audit` section of a job, and a suite: such a section with its data."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from refine_core.audit.abstaining.calibrator import FEWEST_ROWS
from refine_core.audit.gates import Gate
from refine_core.audit.metrics import catalog
from refine_core.config.job import CODE, Count, OneOrMore, ScorerName, Settings, Sources, Text
from refine_core.config.tools import ToolUse
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.records import Message, Problem
from refine_core.errors import InputError, excerpt
from refine_core.generation.generator import Sampling
from refine_core.grading.confidence import REQUEST
from refine_core.grading.grader import Rules
from refine_core.user_code.functions import is_own, name_of

Probe = Literal["hints", "truncation", "mistakes"]
CALIBRATION_KEYS = ("calibration_data", "max_calibration")


def _check_gate(text: str) -> str:
    Gate.parse(text)
    return text


def _check_metric(spec: str) -> str:
    if not is_own(spec) or not name_of(spec).isidentifier():
        raise ValueError(f"{excerpt(spec)} is no function. Write file.py:name or module:name.")
    if name_of(spec) in catalog.ALL:
        raise ValueError(f"{name_of(spec)} is a built-in metric. Give the function another name.")
    return spec


class Audit(ToolUse):
    samples: Count = Field(default=1, description="Responses to each problem.")
    max_tokens: Count = Field(default=2048, description="Tokens of a response.")
    temperature: float | None = Field(
        default=None,
        ge=0,
        description="0 is greedy. Unset, the model's own generation config applies.",
    )
    top_p: float | None = Field(default=None, gt=0, le=1, description="Nucleus sampling.")
    batch_size: Count = Field(default=32, description="Responses that are written at once.")
    ask_confidence: bool = Field(default=False, description="Add a request for `Confidence: X/10`.")
    group_by: Text | None = Field(
        default=None, description="Also report each value of this column."
    )
    rules: Rules = Field(
        default="strict", description="`upstream` reads as ReFIne's authors' code does."
    )
    baselines: list[Text] = Field(
        default=[], description="Also audit `base`, or earlier stages' models."
    )
    probes: Annotated[list[Probe], OneOrMore()] = Field(
        default=[], description="Tests of faithfulness, any of: hints, truncation, mistakes."
    )
    max_probed: Count | None = Field(
        default=None, description="Problems for the probes and the judge, by a seeded sample."
    )
    hacking: bool = Field(default=True, description="Audit each RL stage for reward hacking.")
    max_hacking: Count = Field(default=200, description="Problems for that, by a seeded sample.")
    max_error: float = Field(
        default=0.1, gt=0, lt=1, description="The error that abstaining is to stay under."
    )
    calibration_data: Sources | None = Field(
        default=None,
        description="Rows to fit the calibrated confidence on; else unseen rows of data.train.",
    )
    max_calibration: int | None = Field(
        default=None,
        ge=0,
        description="Rows to fit it on. By default as many as are audited, from 32 to 500.",
    )
    metrics: Annotated[list[Annotated[str, AfterValidator(_check_metric)]], OneOrMore(), CODE] = (
        Field(default=[], description="Your own, as file.py:name. Each is reported under its name.")
    )
    gates: Annotated[list[Annotated[str, AfterValidator(_check_gate)]], OneOrMore()] = Field(
        default=[], description="Such as `accuracy>=0.6`. If one fails, the exit code is 3."
    )

    @field_validator("metrics")
    @classmethod
    def _refuse_one_name_twice(cls, specs: list[str]) -> list[str]:
        if len({*map(name_of, specs)}) < len(specs):
            raise ValueError("two of these functions have one name. Rename one.")
        return specs

    @model_validator(mode="after")
    def _refuse_probes_of_episodes(self) -> Self:
        if self.probes and self.has_tools:
            raise ValueError(
                "the probes test one reply, and not an episode with tools. Remove `probes`, or "
                "audit without tools: `tools: []` and `environment: null`."
            )
        return self

    @model_validator(mode="after")
    def _refuse_too_few_to_calibrate(self) -> Self:
        most = self.max_calibration
        if most is not None and most < FEWEST_ROWS and (most or self.calibration_data):
            raise ValueError(
                f"max_calibration is {most}, and a calibrator needs {FEWEST_ROWS} rows. Raise it. "
                "To calibrate nothing, set it to 0 and give no calibration_data."
            )
        return self

    @property
    def request(self) -> str | None:
        """What is added to each question."""
        return REQUEST if self.ask_confidence else None

    @property
    def metric_names(self) -> list[str]:
        return [*map(name_of, self.metrics)]

    def check_probes(self, scorer: str) -> None:
        if self.probes and scorer == CODE_SCORER:
            raise InputError(
                f"The probe `{self.probes[0]}` compares final answers, and the scorer `code` "
                "judges programs. Leave the probes out."
            )

    def sampling(self, seed: int) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, self.top_p, seed)

    def question(self, problem: Problem, hint: str = "") -> str:
        parts = (problem.question, hint, self.request)
        return "\n\n".join(filter(None, parts))

    def prompt(self, problem: Problem, hint: str = "") -> list[Message]:
        return replace(problem, question=self.question(problem, hint)).prompt


class Suite(Settings):
    data: Sources = Field(description="The problems. `--data` takes its place.")
    max_eval: Count | None = Field(default=None, description="Row limit, by a seeded sample.")
    scorer: ScorerName = Field(default="auto", description="As in a job.")
    audit: Audit = Audit()
