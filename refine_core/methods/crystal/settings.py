"""A `method: crystal` job. Where the authors' code has a setting, it is the default."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.settings import CALIBRATION_KEYS, Audit
from refine_core.config.job import Count, Endpoint, Settings, Text
from refine_core.config.tools import ToolUse
from refine_core.config.training import Ppo, Training
from refine_core.methods.crystal.formulas import Rule, Shape
from refine_core.methods.crystal.metrics import METRICS, SHARED, SUPPORT, verdict

Scheduler = Literal["linear", "cosine", "constant_with_warmup"]


class Example(Settings):
    question: Text = Field(description="With its choices.")
    knowledge: Text = Field(description="The statement that the teacher is to take after.")
    source: Text | None = Field(default=None, description="Show it only for this source's name.")


class Knowledge(Settings):
    source: Literal["teacher", "data"] | None = Field(
        default=None, description="By default `teacher` if the job has one, and else `data`."
    )
    samples: Count = Field(default=20, description="teacher: statements for each question.")
    temperature: float = Field(default=1.0, ge=0, description="teacher: of sampling.")
    top_p: float = Field(default=0.5, gt=0, le=1, description="teacher: nucleus sampling.")
    max_tokens: Count = Field(default=64, description="teacher: tokens of a reply.")
    examples: list[Example] = Field(
        default=[], description="teacher: pairs to show it, in place of the built-in five."
    )


class _Paper(Settings):
    batch_size: Count = Field(default=64, description="Questions in one step, over all ranks.")
    lr_scheduler_type: Scheduler = Field(
        default="constant_with_warmup", description="The learning rate's course after the warm-up."
    )
    max_grad_norm: float = Field(default=0.0, ge=0, description="Gradient clipping; 0 is off.")
    eval_steps: Count = Field(
        default=500, description="Steps between evaluations; each block ends in one too."
    )
    eval_size: int = Field(
        default=1000, ge=0, description="Held-out questions. `imitation` sets them aside for all."
    )
    load_best_model_at_end: bool = Field(
        default=True, description="Export the best model at the end of a block, not the last."
    )
    reasoning_steps: Count = Field(default=500, description="Steps in a block of reasoning.")


class _Reasoning(Settings):
    no_knowledge_weight: float = Field(
        default=0.0, ge=0, description="Weight of answering without knowledge, beside reasoning."
    )


class Direct(_Paper, Training):
    learning_rate: float = Field(default=1e-5, gt=0, description="Peak learning rate of AdamW.")


class Imitation(_Reasoning, Direct):
    introspection_steps: Count = Field(default=500, description="Steps in a block of knowledge.")


class Feedback(_Reasoning, _Paper, Ppo):
    learning_rate: float = Field(default=2e-5, gt=0, description="Peak learning rate of AdamW.")
    max_completion_length: Count = Field(default=32, description="Tokens of a statement.")
    min_completion_length: int = Field(default=2, ge=0, description="Tokens before the end token.")
    temperature: float = Field(
        default=0.7, gt=0, description="Of sampling, and of the trained policy."
    )
    kl_coef: float = Field(
        default=0.2, ge=0, description="Weight of the KL penalty. At 0 there is no reference."
    )
    vf_coef: float = Field(default=1.0, ge=0, description="Weight of the value loss.")
    whiten_rewards: bool = Field(
        default=True, description="Scale each batch's token rewards to a deviation of 1."
    )
    normalization_samples: int = Field(
        default=1000,
        ge=0,
        description="Completions that fix the reward's mean and scale; 0 is off.",
    )
    ppo_steps: Count = Field(default=500, description="Steps in a block of PPO.")
    schedule: Literal["interleaved", "joint", "ppo_only"] = Field(
        default="interleaved", description="`joint` sums PPO's and reasoning's losses in each step."
    )
    reward_shape: Shape = Field(
        default="tanh_margin", description="What the knowledge is to raise."
    )
    frozen_reward: bool = Field(
        default=False, description="The imitation model gives the reward, not the current one."
    )


class ChoiceAudit(Audit):
    max_tokens: Count = Field(default=32, description="Tokens of a statement.")
    temperature: float | None = Field(default=1.0, ge=0, description="0 is greedy.")
    top_p: float | None = Field(default=0.5, gt=0, le=1, description="Nucleus sampling.")
    batch_size: Count = Field(default=320, description="Statements that are written at once.")
    statements: Count = Field(default=10, description="Statements behind each answer.")
    combine: Rule = Field(default="max", description="How their probabilities make one choice.")
    no_knowledge_votes: bool = Field(
        default=False, description="Count the answer without knowledge as one more statement."
    )
    baselines: list[Text] = Field(
        default=[], description="Also audit `base`, `imitation` or `direct`, which adds its stage."
    )

    @model_validator(mode="after")
    def _refuse_what_needs_a_trace(self) -> Self:
        for key in ("probes", "ask_confidence", "rules", *CALIBRATION_KEYS, *ToolUse.model_fields):
            if getattr(self, key) != Audit.model_fields[key].default:
                raise ValueError(f"{key} is for models that write out their answer. Remove it.")
        return self


class CrystalJob(AuditedJob):
    max_question_tokens: Count = Field(
        default=256,
        description="A longer question loses some of its passage or stem, never a choice.",
    )
    max_knowledge_tokens: Count = Field(
        default=32, description="Silver statements are cut to this, end token included."
    )
    teacher: Endpoint | None = None
    knowledge: Knowledge = Knowledge()
    imitation: Imitation = Imitation()
    ppo: Feedback = Feedback()
    direct: Direct = Direct()
    audit: ChoiceAudit = ChoiceAudit()

    metrics: ClassVar = METRICS
    shared_metrics: ClassVar = SHARED
    verdict = staticmethod(verdict)

    @property
    def earlier_models(self) -> Sequence[str]:
        return "imitation", "direct"

    def unmeasured(self) -> dict[str, str]:
        return super().unmeasured() | (
            {} if self.judge else dict.fromkeys(SUPPORT, "add a `judge`")
        )

    @property
    def uses_teacher(self) -> bool:
        return self.teacher is not None and self.knowledge.source != "data"

    @model_validator(mode="before")
    @classmethod
    def _train_direct_as_imitation(cls, values: Any) -> Any:
        """For a fair baseline, `direct` takes the keys that it lacks from `imitation`."""
        if not isinstance(values, dict):
            return values
        first, own = values.get("imitation"), values.get("direct", {})
        if not (isinstance(first, dict) and isinstance(own, dict)):
            return values
        keys = Direct.model_fields.keys() - ({"max_steps"} if "num_train_epochs" in own else set())
        return values | {"direct": {key: x for key, x in first.items() if key in keys} | own}

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.knowledge.source == "teacher" and self.teacher is None:
            raise ValueError(
                "knowledge.source is `teacher`, but the job has none. "
                "Add `teacher: {model: NAME}`, with a `url` if it is served."
            )
        names = {source.name for source in self.data.train}
        for example in self.knowledge.examples:
            if example.source and example.source not in names:
                raise ValueError(
                    f"knowledge.examples: no source in data.train has the name {example.source!r}."
                )
        if self.scorer != "auto":
            raise ValueError(
                "Crystal picks the likeliest choice, and takes no `scorer`. Remove it."
            )
        return self
