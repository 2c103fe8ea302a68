"""The `sft`, `grpo` and `ppo` sections of a job. Names are TRL's wherever TRL has the setting."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from refine_core.config.job import MODEL, Count, Settings, Text, Url
from refine_core.errors import InputError

# What makes each of these losses what it is.
_LOSS_NEEDS = {
    "gspo": {"importance_sampling_level": "sequence"},
    "rloo": {"importance_sampling_level": "sequence", "scale_rewards": "none"},
}
# GSPO's ratio is a geometric mean, which stays so near 1 that the usual range would never clip.
_GSPO_CLIP_RANGE = {"epsilon": 3e-4, "epsilon_high": 4e-4}
ADAPTER_SHAPE = ("r", "lora_alpha", "target_modules", "use_rslora")


class Lora(Settings):
    r: Count = Field(default=16, description="Rank of the adapters.")
    lora_alpha: float = Field(
        default=32, gt=0, description="Their output is scaled by this over `r`."
    )
    lora_dropout: float = Field(
        default=0.0, ge=0, lt=1, description="Dropout on their input (SFT only)."
    )
    target_modules: Literal["all-linear"] | list[Text] = Field(
        default="all-linear", description="The layers that get one."
    )
    use_rslora: bool = Field(
        default=False, description="Divide `lora_alpha` by the root of `r`, for high ranks."
    )
    adapter: Annotated[Text | None, MODEL] = Field(
        default=None,
        description="A PEFT adapter to go on training, with its own rank, scale and layers: a "
        "folder, s3://BUCKET/PATH or a hub name.",
    )
    load_in_4bit: bool = Field(
        default=False, description="QLoRA: keep the frozen linear layers in 4 bits."
    )
    bnb_4bit_quant_type: Literal["nf4", "fp4"] = Field(
        default="nf4", description="With `load_in_4bit`, the 16 values that a weight can have."
    )
    bnb_4bit_use_double_quant: bool = Field(
        default=True, description="With `load_in_4bit`, also quantize the blocks' scales."
    )

    @model_validator(mode="after")
    def _refuse_keys_without_effect(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        if self.adapter and (keys := [key for key in ADAPTER_SHAPE if key in changed]):
            raise ValueError(
                f"{keys[0]} cannot be changed in an adapter that is trained on. Remove it, or name "
                "the adapter as the job's `model` to train a new one on top."
            )
        if not self.load_in_4bit and (keys := [key for key in changed if key.startswith("bnb_")]):
            raise ValueError(f"{keys[0]} needs load_in_4bit. Set that to true, or remove it.")
        return self


class Training(Settings):
    learning_rate: float = Field(gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(description="Sequences in one step, over all ranks.")
    per_device_train_batch_size: Count | None = Field(
        default=None,
        description="Sequences in one forward pass; it changes memory, not the result.",
    )
    num_train_epochs: float = Field(default=1, gt=0, description="Passes over the data.")
    max_steps: Count | None = Field(
        default=None, description="Steps, in place of `num_train_epochs`."
    )
    lr_scheduler_type: Literal["linear", "cosine", "constant_with_warmup"] = Field(
        default="linear", description="The learning rate's course after the warm-up."
    )
    warmup_steps: float = Field(
        default=0, ge=0, description="Steps, or below 1 their share of the run."
    )
    weight_decay: float = Field(default=0.0, ge=0, description="AdamW's weight decay.")
    max_grad_norm: float = Field(default=1.0, ge=0, description="Gradient clipping; 0 is off.")
    gradient_checkpointing: bool = Field(
        default=False, description="Trade a third more time for memory."
    )
    lora: Lora | None = Field(default=None, description="Train adapters in place of all weights.")
    logging_steps: Count = Field(default=1, description="Steps between lines of metrics.jsonl.")
    eval_steps: Count = Field(
        default=50, description="Steps between evaluations; the last always has one."
    )
    eval_size: int = Field(
        default=32, ge=0, description="Training rows to hold out, at most a tenth."
    )
    eval_samples: int = Field(default=2, ge=0, description="Answers to log at each evaluation.")

    @model_validator(mode="after")
    def _require_whole_passes(self) -> Self:
        parts = self.updates_per_batch
        if extra := self.batch_size % parts:
            raise ValueError(
                f"batch_size={self.batch_size} does not split into num_mini_batches={parts}. "
                f"Use a multiple, such as {self.batch_size - extra + parts}."
            )
        if self.update_size % (size := self.per_device_train_batch_size or 1):
            whole = "batch_size" if parts == 1 else "batch_size / num_mini_batches"
            raise ValueError(
                f"per_device_train_batch_size={size} does not divide {whole}="
                f"{self.update_size}. Use a divisor, or leave it out."
            )
        return self

    @property
    def updates_per_batch(self) -> int:
        return 1

    @property
    def update_size(self) -> int:
        return self.batch_size // self.updates_per_batch

    def micro_batch(self, ranks: int, section: str) -> int:
        """Return the sequences in one forward pass, or raise if the ranks cannot share a step."""
        given, parts = self.per_device_train_batch_size, self.updates_per_batch
        if extra := self.batch_size % (unit := ranks * parts * (given or 1)):
            how = f" in {parts} mini-batches" if parts > 1 else ""
            how += f" in passes of per_device_train_batch_size={given}" if given else ""
            raise InputError(
                f"{section}.batch_size={self.batch_size} cannot be shared by {ranks} ranks"
                f"{how}. Use a multiple of {unit}, such as "
                f"{self.batch_size - extra + unit}, or fewer ranks."
            )
        return given or max(size for size in range(1, 5) if self.update_size % (ranks * size) == 0)

    def steps_for(self, rows: int, rows_per_step: float) -> int:
        return self.max_steps or math.ceil(rows * self.num_train_epochs / rows_per_step)


class Sft(Training):
    learning_rate: float = Field(default=2e-5, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=16, description="Sequences in one step, over all ranks.")
    max_length: Count = Field(default=2048, description="Tokens of a sequence, prompt included.")
    overlong: Literal["truncate", "drop"] = Field(
        default="truncate", description="For longer rows."
    )


class Online(Training):
    """What the trainers that sample share."""

    learning_rate: float = Field(default=1e-6, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=32, description="Completions in one step, over all ranks.")
    max_completion_length: Count = Field(default=512, description="Tokens of a completion.")
    soft_punish_cache: float = Field(
        default=0,
        ge=0,
        description="The last tokens of `max_completion_length`, or below 1 their share, over "
        "which a penalty grows to 1; 0 is off.",
    )
    temperature: float = Field(
        default=1.0, gt=0, description="Of sampling, and of the trained policy."
    )
    top_p: float = Field(default=1.0, description="Must be 1.")
    require_signal: bool = Field(
        default=True, description="Fail if the rewards never prefer one completion to another."
    )
    vllm_mode: Literal["colocate", "server"] = Field(
        default="colocate", description="vLLM samples on the ranks' own GPUs, or on a server's."
    )
    vllm_gpu_memory_utilization: float = Field(
        default=0.3, gt=0, lt=1, description="colocate: vLLM's share of each GPU's memory."
    )
    vllm_enable_sleep_mode: bool = Field(
        default=False, description="colocate: free that memory during each update."
    )
    vllm_server_base_url: Url = Field(
        default="http://127.0.0.1:8000", description="server: its address, without /v1."
    )

    @property
    def batches_ahead(self) -> int:
        """How many are sampled beside the one that is trained on next."""
        return 0

    @property
    def open_episodes(self) -> int:
        return self.batch_size * (1 + self.batches_ahead)

    @model_validator(mode="after")
    def _require_on_policy(self) -> Self:
        if self.top_p != 1:
            raise ValueError(
                f"top_p={self.top_p} would sample from another distribution than the one that is "
                "trained, which biases the gradient. Remove it, and lower temperature instead."
            )
        return self

    @model_validator(mode="after")
    def _require_room_for_the_penalty(self) -> Self:
        if self.soft_punish_cache > self.max_completion_length:
            raise ValueError(
                f"soft_punish_cache={self.soft_punish_cache:g} is more than max_completion_length="
                f"{self.max_completion_length}. Lower it, or give a share such as 0.2."
            )
        return self


class ConfidenceRequest(Settings):
    ask_confidence: bool = Field(
        default=False,
        description="Add a request for `Confidence: X/10`, here and in the audit; with the "
        "`calibration` reward, true.",
    )

    @property
    def binds_audit(self) -> bool:
        """Whether the audit must ask, or not ask, as training does."""
        return self.ask_confidence


class Grpo(Online):
    num_generations: int = Field(default=4, ge=2, description="Completions for each prompt.")
    beta: float = Field(default=0.0, ge=0, description="Weight of the KL penalty.")
    num_iterations: Count = Field(default=1, description="Steps on each batch of completions.")
    epsilon: float = Field(
        default=0.2, gt=0, description="Clip range of the probability ratio; for `gspo`, 3e-4."
    )
    epsilon_high: float | None = Field(
        default=None,
        gt=0,
        description="A separate upper clip range; for `gspo` without an `epsilon`, 4e-4.",
    )
    loss_type: Literal["dapo", "grpo", "dr_grpo", "gspo", "rloo"] = Field(
        default="dapo",
        description="The first three average over the batch's tokens, each completion's, or a "
        "constant. `gspo` and `rloo` clip whole completions.",
    )
    importance_sampling_level: Literal["token", "sequence"] = Field(
        default="token", description="Whose ratio is clipped; for `gspo` and `rloo`, `sequence`."
    )
    scale_rewards: Literal["group", "batch", "none"] = Field(
        default="group",
        description="Whose standard deviation divides the advantages; for `rloo`, `none`.",
    )
    mask_truncated_completions: bool = Field(
        default=False, description="No loss on cut-off completions."
    )
    max_refill_rounds: int = Field(
        default=0,
        ge=0,
        description="Extra rounds of sampling in a step, to replace tied groups; 0 is off.",
    )
    skip_tied_prompts: bool = Field(
        default=False, description="Pass over a prompt, by chance, if its last groups tied."
    )
    max_staleness: int = Field(
        default=0,
        ge=0,
        le=64,
        description="Steps by which sampling may run ahead of training; 0 is synchronous.",
    )

    @property
    def prompts_per_batch(self) -> int:
        return self.batch_size // self.num_generations

    @property
    def batches_ahead(self) -> int:
        return self.max_staleness // self.num_iterations

    @model_validator(mode="after")
    def _require_freedom_to_run_ahead(self) -> Self:
        if not (most := self.max_staleness):
            return self
        if most < self.num_iterations:
            raise ValueError(
                f"max_staleness={most} is less than the num_iterations={self.num_iterations} steps "
                "that one batch lasts, so none could be sampled ahead. Raise it, or remove it."
            )
        if self.max_refill_rounds:
            raise ValueError(
                "max_refill_rounds makes a step wait for more rollouts, which max_staleness is "
                "there to avoid. Remove one; skip_tied_prompts goes with either."
            )
        if self.vllm_enable_sleep_mode and self.vllm_mode == "colocate":
            raise ValueError(
                "vllm_enable_sleep_mode would drop the requests that max_staleness keeps open "
                "during an update. Remove one."
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _take_the_defaults_of_the_loss(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        loss = str(values.get("loss_type"))
        clip_range = _GSPO_CLIP_RANGE if loss == "gspo" and "epsilon" not in values else {}
        return {**_LOSS_NEEDS.get(loss, {}), **clip_range, **values}

    @model_validator(mode="after")
    def _require_what_the_loss_needs(self) -> Self:
        for key, needed in _LOSS_NEEDS.get(self.loss_type, {}).items():
            if (given := getattr(self, key)) != needed:
                raise ValueError(
                    f"{key}={given} conflicts with loss_type={self.loss_type}, which needs "
                    f"{needed}. Remove {key}, or use loss_type: grpo."
                )
        return self

    @model_validator(mode="after")
    def _require_whole_groups(self) -> Self:
        if extra := self.batch_size % self.num_generations:
            raise ValueError(
                f"batch_size={self.batch_size} splits a group of {self.num_generations} "
                "completions. Use a multiple of num_generations, such as "
                f"{self.batch_size - extra + self.num_generations}."
            )
        return self


class Ppo(Online):
    min_completion_length: int = Field(default=0, ge=0, description="Tokens before the end token.")
    num_ppo_epochs: Count = Field(default=4, description="Passes over each batch of completions.")
    num_mini_batches: Count = Field(default=1, description="Updates in each pass.")
    kl_coef: float = Field(
        default=0.05, ge=0, description="Weight of the KL penalty. At 0 there is no reference."
    )
    cliprange: float = Field(default=0.2, gt=0, description="Clip range of the probability ratio.")
    cliprange_value: float = Field(default=0.2, gt=0, description="Clip range of the values.")
    vf_coef: float = Field(default=0.1, ge=0, description="Weight of the value loss.")
    gamma: float = Field(default=1.0, ge=0, le=1, description="Discount for each token.")
    lam: float = Field(default=0.95, ge=0, le=1, description="GAE's lambda.")
    whiten_rewards: bool = Field(
        default=False, description="Scale each batch's token rewards to a deviation of 1."
    )
    normalization_samples: int = Field(
        default=0, ge=0, description="Completions that fix the reward's mean and scale; 0 is off."
    )

    @property
    def updates_per_batch(self) -> int:
        return self.num_mini_batches

    @model_validator(mode="after")
    def _require_room_to_end(self) -> Self:
        if self.min_completion_length >= self.max_completion_length:
            raise ValueError(
                f"min_completion_length={self.min_completion_length} leaves no room for the end "
                f"token. Lower it to below max_completion_length={self.max_completion_length}."
            )
        return self
