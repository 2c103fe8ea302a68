"""The `audit` section of a job."""

from pydantic import Field

from refine_core.config import Count, Settings, Text
from refine_core.grading.grader import Rules
from refine_core.inference.generator import Sampling


class Audit(Settings):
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

    def sampling(self, seed: int) -> Sampling:
        return Sampling(self.max_tokens, self.temperature, self.top_p, seed)
