"""The `dpo` section of a job. Names are TRL's wherever TRL has the setting."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from refine_core.config.job import Count
from refine_core.config.training import Training

LossType = Literal[
    "sigmoid",
    "sigmoid_norm",
    "hinge",
    "ipo",
    "robust",
    "udpo",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
    "sft",
]
_SMOOTHED = ("robust", "udpo", "exo_pair")


class Dpo(Training):
    learning_rate: float = Field(default=1e-6, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=32, description="Pairs in one step, over all ranks.")
    per_device_train_batch_size: Count | None = Field(
        default=None, description="Pairs in one forward pass; it changes memory, not the result."
    )
    eval_size: int = Field(
        default=32, ge=0, description="Training prompts to hold out, at most a tenth."
    )
    beta: float = Field(
        default=0.1, gt=0, description="The higher, the nearer the model stays to its start."
    )
    loss_type: list[LossType] = Field(
        default=["sigmoid"], min_length=1, description="One loss, or several that are added."
    )
    loss_weights: list[Annotated[float, Field(ge=0)]] | None = Field(
        default=None, description="One for each of `loss_type`; by default all are 1."
    )
    label_smoothing: float = Field(
        default=0.0,
        ge=0,
        lt=0.5,
        description="The chance that a label is wrong, for `robust`, `udpo` and `exo_pair`.",
    )
    discopop_tau: float = Field(
        default=0.05, gt=0, description="How gently `discopop` passes between its two losses."
    )
    max_length: Count = Field(default=1024, description="Tokens of a prompt with one answer.")
    overlong: Literal["truncate", "drop"] = Field(
        default="truncate", description="For pairs with a longer answer."
    )

    @field_validator("loss_type", "loss_weights", mode="before")
    @classmethod
    def _allow_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _require_a_weight_for_each_loss(self) -> Self:
        if (weights := self.loss_weights) is None:
            return self
        if len(weights) != len(self.loss_type):
            raise ValueError(
                f"loss_weights has {len(weights)} items, and loss_type {len(self.loss_type)}. "
                "Give one weight for each loss."
            )
        if not any(weights):
            raise ValueError("loss_weights are all 0, so nothing would be learnt. Raise one.")
        return self

    @model_validator(mode="after")
    def _require_smoothing_where_it_acts(self) -> Self:
        if "exo_pair" in self.loss_type and not self.label_smoothing:
            raise ValueError("exo_pair is infinite at label_smoothing=0. Set it to 0.001, say.")
        if self.label_smoothing and not {*self.loss_type} & {*_SMOOTHED}:
            raise ValueError(
                f"label_smoothing has no effect on {' or '.join(self.loss_type)}. Remove it, or "
                f"set loss_type to one of: {', '.join(_SMOOTHED)}."
            )
        return self

    @property
    def losses(self) -> list[tuple[LossType, float]]:
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        return [*zip(self.loss_type, weights, strict=True)]
