"""The `judge` section of a job."""

from pydantic import Field

from refine_core.config.job import Count, Endpoint


class JudgeSettings(Endpoint):
    max_tokens: Count = Field(default=4096, description="Tokens of a reply, reasoning included.")
    temperature: float | None = Field(
        default=None, ge=0, description="Unset, the judge's own generation config applies."
    )
