"""The `rewards` of a job."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from refine_core.config.job import OneOrMore, Settings, Text
from refine_core.judges.settings import JudgeSettings

DEFAULT_RUBRIC = "It should do what was asked, be true, and be easy to follow."


class RewardSpec(Settings):
    function: Text | None = Field(
        default=None,
        description="`accuracy`, `calibration`, `think_format`, file.py:name or module:name.",
    )
    model: Text | None = Field(
        default=None, description="Or a reward model: a sequence classifier with one output."
    )
    judge: JudgeSettings | None = Field(
        default=None, description="Or a served model that rates, with the keys of a job's `judge`."
    )
    rubric: Text = Field(default=DEFAULT_RUBRIC, description="What the judge is to look for.")
    name: Text | None = Field(
        default=None, description="In the logs; by default the function's, `model` or `judge`."
    )
    weight: float = Field(default=1.0, description="Its factor in the total reward.")

    @property
    def title(self) -> str:
        own = self.function.rpartition(":")[2] if self.function else None
        return self.name or own or ("model" if self.model else "judge")

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if sum(source is not None for source in (self.function, self.model, self.judge)) != 1:
            raise ValueError("a reward needs exactly one of `function`, `model` and `judge`.")
        if self.judge and not self.judge.url:
            raise ValueError("a judge that rewards must be served. Add its `url`.")
        if self.rubric != DEFAULT_RUBRIC and not self.judge:
            raise ValueError("only a judge reads a `rubric`. Remove it.")
        return self


RewardSpecs = Annotated[list[RewardSpec], OneOrMore("function")]
