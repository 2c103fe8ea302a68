"""The `distill` section of a job. Names are TRL's wherever TRL has the setting."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from refine_core.config.job import Count
from refine_core.config.training import Online, Sft, Training

_ANSWER_KEYS = ("teacher_temperature", "drop_wrong", "max_length")
_ON_POLICY_KEYS = ("lmbda", "beta", "temperature", "vllm_mode")


class Distill(Online):
    mode: Literal["on_policy", "answers"] = Field(
        default="on_policy",
        description="Learn from the teacher's probabilities of the student's own tokens, which "
        "needs one vocabulary, or from the text of the teacher's answers.",
    )
    learning_rate: float = Field(default=1e-5, gt=0, description="Peak learning rate of AdamW.")
    max_completion_length: Count = Field(
        default=512, description="Tokens of the student's completion, and of the teacher's answer."
    )
    lmbda: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="on_policy: the share of rows that the student writes; the teacher, the rest.",
    )
    beta: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="on_policy: 1 is the reverse KL, 0 the forward KL, and between them the JSD.",
    )
    temperature: float = Field(
        default=1.0, gt=0, description="on_policy: of sampling, and of both distributions."
    )
    teacher_temperature: float | None = Field(
        default=None, ge=0, description="Of the teacher's answers. 0 is greedy; unset, its own."
    )
    drop_wrong: bool = Field(
        default=True, description="Leave out the teacher's answers that miss their row's gold."
    )
    max_length: Count | None = Field(
        default=None,
        description="Leave out a teacher's answer that, with its prompt, has more of the "
        "student's tokens; unset, what the student can read.",
    )
    # There is no reward, so these are no keys.
    soft_punish_cache: ClassVar[float] = 0  # type: ignore[misc]
    require_signal: ClassVar[bool] = False  # type: ignore[misc]

    @property
    def is_on_policy(self) -> bool:
        return self.mode == "on_policy"

    @property
    def needs_answers(self) -> bool:
        return not self.is_on_policy or self.lmbda < 1

    def changed(self, *keys: str) -> list[str]:
        """Those that are not at their default."""
        return [key for key in keys if getattr(self, key) != Distill.model_fields[key].default]

    def as_sft(self, context_length: int) -> Sft:
        """For the teacher's answers. One that was truncated would be taught without its end."""
        shared = {key: getattr(self, key) for key in Training.model_fields}
        limit = min(self.max_length or context_length, context_length)
        return Sft(**shared, max_length=limit, overlong="drop")

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        if not self.is_on_policy and (keys := self.changed(*_ON_POLICY_KEYS)):
            instead = ", and set teacher_temperature" * (keys[0] == "temperature")
            raise ValueError(f"{keys[0]} is for `mode: on_policy`. Remove it{instead}.")
        if not self.needs_answers and (keys := self.changed(*_ANSWER_KEYS)):
            raise ValueError(
                f"{keys[0]} is for the teacher's answers, and at lmbda=1 only the student writes. "
                "Remove it, lower lmbda, or set `mode: answers`."
            )
        return self
