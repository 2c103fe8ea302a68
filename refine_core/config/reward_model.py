"""The `reward_model` section of a job. Names are TRL's wherever TRL has the setting."""

from pydantic import Field

from refine_core.config.job import Count
from refine_core.config.training import Training

MARGIN = "margin"
"""The column with the lead that a row's better answer is to have."""


class RewardTraining(Training):
    learning_rate: float = Field(default=2e-5, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=32, description="Pairs in one step, over all ranks.")
    per_device_train_batch_size: Count | None = Field(
        default=None, description="Pairs in one forward pass; it changes memory, not the result."
    )
    max_length: Count = Field(
        default=1024, description="Tokens of a prompt and one answer. Longer pairs are left out."
    )
    center_rewards_coefficient: float | None = Field(
        default=None, ge=0, description="Weight of a loss that keeps scores near 0, such as 0.01."
    )
    eval_size: int = Field(
        default=32, ge=0, description="Training prompts to hold out, at most a tenth."
    )
    eval_samples: int = Field(
        default=2, ge=0, description="Pairs to log with their scores at each evaluation."
    )
