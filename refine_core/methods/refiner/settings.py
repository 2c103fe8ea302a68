"""A `method: refiner` job. Where the paper or its code has a setting, it is the default."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.settings import CALIBRATION_KEYS, Audit
from refine_core.config.job import CODE, MODEL, Count, Endpoint, Settings, Text
from refine_core.config.tools import ToolUse
from refine_core.config.training import Ppo, Training
from refine_core.methods.refiner.metrics import METRICS, SHARED, verdict

Percent = Annotated[int, Field(ge=1, le=100, strict=True)]


class Frozen(Endpoint):
    demonstrations: Count = Field(
        default=2, description="Solved problems to show it, beside a repair of each kind."
    )
    strategy: Literal["few_shot", "self_consistency", "react"] = Field(
        default="few_shot", description="How it comes to each try."
    )
    samples: Count = Field(default=5, description="self_consistency: replies that vote.")
    temperature: float = Field(default=0.7, gt=0, description="self_consistency: of sampling.")
    react_steps: Count = Field(default=3, description="react: replies for one try, at most.")


class Supervised(Training):
    learning_rate: float = Field(default=1e-4, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=16, description="Sequences in one step, over all ranks.")
    num_train_epochs: float = Field(default=20, gt=0, description="Passes over the data.")
    eval_steps: Count = Field(
        default=500, description="Steps between evaluations; each epoch ends in one too."
    )
    eval_size: int = Field(default=200, ge=0, description="How many of `held_out` to evaluate on.")
    load_best_model_at_end: bool = Field(
        default=True, description="Export the epoch with the lowest held-out loss, not the last."
    )
    dropout: bool = Field(default=True, description="Train with the model's own dropout.")


class Warmup(Supervised):
    share: float = Field(default=0.1, gt=0, le=1, description="The share of problems to use.")


class Critic(Supervised):
    model: Annotated[Text | None, MODEL] = Field(
        default=None, description="What it starts from: a model, or `warmup`; else the job's."
    )


class Loop(Supervised):
    batch_size: Count = Field(default=16, description="Problems in one step, over all ranks.")
    turns: Count = Field(default=3, description="Terms of the loss: a first try, and repairs.")
    temperature: float = Field(default=1.0, ge=0, description="Of the tries; 0 is greedy.")
    top_p: float = Field(default=0.5, gt=0, le=1, description="Nucleus sampling.")
    max_completion_length: Count = Field(default=128, description="Tokens of a try.")
    noise: float = Field(default=0.0, ge=0, le=1, description="The share of random feedback.")
    perturb_right_tries: float = Field(
        default=0.0, ge=0, le=1, description="The share of right tries that get a mistake put in."
    )

    @property
    def update_size(self) -> int:
        return self.batch_size * self.turns


class CriticData(Settings):
    perturbed: int = Field(default=3, ge=0, description="Rule-made variants of each gold.")
    second_edit: float = Field(
        default=0.2, ge=0, le=1, description="The share of those that are edited once more."
    )
    tries: int = Field(default=1, ge=0, description="The generator's own tries at each problem.")
    written: int = Field(default=0, ge=0, description="Mistakes that `teacher` writes for each.")
    temperature: float = Field(default=1.0, ge=0, description="Of the generator and the teacher.")
    max_tokens: Count = Field(default=128, description="Tokens of their replies.")
    max_problems: Count | None = Field(default=None, description="A limit, by a seeded sample.")

    @model_validator(mode="after")
    def _require_mistakes(self) -> Self:
        if not (self.perturbed or self.tries or self.written):
            raise ValueError("the critic would see no mistake. Raise perturbed, tries or written.")
        return self


class RepairAudit(Audit):
    max_tokens: Count = Field(default=128, description="Tokens of a try, and of feedback.")
    batch_size: Count = Field(default=64, description="Responses that are written at once.")
    rounds: Count = Field(default=1, description="Repairs after the learned critic's feedback.")
    oracle_rounds: Count = Field(
        default=3, description="The same, with the oracle and the control."
    )
    noise_percent: list[Percent] = Field(
        default=[], description="Also measure an oracle that is random this often, as in [25, 50]."
    )
    baselines: list[Text] = Field(
        default=[], description="Also audit `base`, `warmup` or `ppo`, which adds its stage."
    )

    @model_validator(mode="after")
    def _refuse_what_has_no_effect(self) -> Self:
        keys = ("samples", "temperature", "top_p", "probes", "ask_confidence", "rules")
        for key in (*keys, *CALIBRATION_KEYS, *ToolUse.model_fields):
            if getattr(self, key) != Audit.model_fields[key].default:
                raise ValueError(f"{key} has no effect on REFINER's one greedy try. Remove it.")
        return self


class RefinerJob(AuditedJob):
    task: Annotated[Text, CODE] = Field(
        default="math", description="`math`, `logic`, `norms`, or your own as file.py:Name."
    )
    held_out: int = Field(
        default=200, ge=0, description="Training problems that no stage trains on, at most a tenth."
    )
    generator: Frozen | None = None
    teacher: Endpoint | None = None
    warmup: Warmup = Warmup()
    critic_data: CriticData = CriticData()
    critic: Critic = Critic()
    loop: Loop = Loop()
    ppo: Ppo = Ppo()
    audit: RepairAudit = RepairAudit()

    metrics: ClassVar = METRICS
    shared_metrics: ClassVar = SHARED
    verdict = staticmethod(verdict)

    @property
    def earlier_models(self) -> Sequence[str]:
        return "warmup", "ppo"

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.judge:
            raise ValueError("REFINER's audit asks no judge. Remove `judge`.")
        if self.critic_data.written and not self.teacher:
            raise ValueError("critic_data.written needs a teacher. Add `teacher: {model: NAME}`.")
        if self.teacher and not self.critic_data.written:
            raise ValueError("`teacher` is given nothing to do. Set critic_data.written.")
        if self.generator and self.critic.model == "warmup":
            raise ValueError("a frozen `generator` has no warm-up. Remove critic.model.")
        if self.generator and self.audit.baselines:
            raise ValueError("a frozen `generator` has no earlier models. Remove audit.baselines.")
        if self.scorer != "auto":
            raise ValueError("REFINER's `task` judges its steps, and takes no `scorer`. Remove it.")
        return self

    def unmeasured(self) -> dict[str, str]:
        audit = self.audit
        measured = {f"exact_match_noise@{percent}" for percent in audit.noise_percent}
        for critic, rounds in (("critic", audit.rounds), ("oracle", audit.oracle_rounds)):
            for change in ("fixed", "broken"):
                measured |= {f"{critic}_{change}_rate@{n + 1}" for n in range(rounds)}
        fix = "see audit.rounds, audit.oracle_rounds and audit.noise_percent"
        return {name: fix for name in self.gated if "@" in name and name not in measured}
