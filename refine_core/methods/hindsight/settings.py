"""The sections of a `method: hindsight` job."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.metrics import catalog
from refine_core.audit.settings import CALIBRATION_KEYS, Audit
from refine_core.config.job import Count, Settings, Sources, Text
from refine_core.config.training import Training
from refine_core.data.columns.fields import is_whole_text
from refine_core.errors import InputError
from refine_core.methods.hindsight.audit.metrics import GENERAL_TEXT, METRICS, SHARED, verdict
from refine_core.models.names import TINY_SEQ2SEQ

Form = Literal["p", "n", "pn", "np"]
NEEDS_CAUSAL = "a chain needs a causal model, not an encoder-decoder one. Pick another `model`."


def _check_phrase(text: str) -> str:
    if not (is_whole_text(text) and text.strip()):
        raise ValueError("a phrase needs words. Write some.")
    return text.strip()


Phrase = Annotated[str, AfterValidator(_check_phrase)]


class Phrases(Settings):
    good: Phrase = Field(description="Stands before a good answer.")
    bad: Phrase = Field(description="Stands before a bad one.")
    better: Phrase | None = Field(
        default=None, description="Before one that beats the last; unset, `good` is."
    )
    worse: Phrase | None = Field(default=None, description="The reverse; unset, `bad` is.")

    @model_validator(mode="after")
    def _require_a_difference(self) -> Self:
        if same := {self.good, self.better} & {self.bad, self.worse} - {None}:
            raise ValueError(f"{same.pop()!r} would mark both kinds of answer. Change one.")
        return self


class Feedback(Phrases):
    good: Phrase = Field(default="Good answer:", description="The marker that the export adds.")
    bad: Phrase = Field(default="Bad answer:", description="Its opposite.")
    better: Phrase = Field(default="Better answer:", description="After a worse answer.")
    worse: Phrase = Field(default="Worse answer:", description="After a better one.")
    task: Literal["none", "auto", "dialogue", "summary", "qa", "reasoning"] = Field(
        default="auto", description="Whose built-in phrases are added. `auto` goes by each row."
    )
    own: list[Phrases] = Field(default=[], description="Further phrases.")
    written: bool = Field(default=True, description="Use the data's feedback as a marker too.")
    share: float = Field(
        default=0.5, ge=0, lt=1, description="Chains with any of these in place of the markers."
    )


class GeneralText(Settings):
    data: Sources = Field(description="Rows with a `text`.")
    weight: float = Field(default=1.5, ge=0, description="Of its loss. At 0 it is only audited.")
    batch_size: Count | None = Field(
        default=None, description="Passages in one step; by default as many as chains."
    )
    max_length: int = Field(default=512, ge=2, description="Tokens of a passage.")
    eval_size: int = Field(
        default=200, ge=0, description="Rows to hold out for the audit, at most a tenth."
    )


class Hindsight(Training):
    learning_rate: float = Field(default=2e-5, gt=0, description="Peak learning rate of AdamW.")
    batch_size: Count = Field(default=16, description="Chains in one step, over all ranks.")
    max_length: Count = Field(default=2048, description="Tokens of a chain, prompt included.")
    objective: Literal["chains", "sft", "sft_both", "unlikelihood"] = Field(
        default="chains", description="The others are baselines, which use no markers."
    )
    forms: list[Form] = Field(
        default=["p", "n", "pn", "np"],
        min_length=1,
        description="Orders of the preferred (p) and the rejected (n) answer.",
    )
    loss_on: Literal["all", "last"] = Field(default="all", description="Of a chain's answers.")
    rankings: Literal["pairs", "chains"] = Field(
        default="pairs", description="Each ordered pair of a ranking, or one answer of each rank."
    )
    max_answers: int = Field(default=4, ge=2, description="Answers in such a chain.")
    questions: float = Field(
        default=0.1, ge=0, lt=1, description="The share that asks which of two answers is better."
    )
    min_masking: float = Field(default=0.0, ge=0, lt=1, description="Least share that is hidden.")
    max_masking: float = Field(default=0.05, ge=0, lt=1, description="Greatest share; 0 is off.")
    general_text: GeneralText | None = None

    @model_validator(mode="after")
    def _check_chains(self) -> Self:
        if self.min_masking > self.max_masking:
            raise ValueError("min_masking is above max_masking. Lower it.")
        if self.objective == "chains" and not self.trains_first("p"):
            raise ValueError(
                "these forms never train the good marker right after the prompt, which is how "
                "the model is served. Add `p` to forms."
            )
        if self.loss_on == "last" and self.objective != "chains":
            raise ValueError("a baseline has no chains. Remove loss_on.")
        return self

    def trains_first(self, letter: str) -> bool:
        """Whether an answer of this kind is learnt right after the prompt and its marker."""
        firsts = (form[0] for form in self.forms if len(form) == 1 or self.loss_on == "all")
        return self.objective == "chains" and letter in firsts

    @property
    def passages(self) -> int:
        """Of general text, in one step."""
        text = self.general_text
        return (text.batch_size or self.batch_size) if text and text.weight else 0

    @property
    def update_size(self) -> int:
        return self.batch_size + self.passages

    @model_validator(mode="after")
    def _require_whole_passes(self) -> Self:
        size = self.per_device_train_batch_size or 1
        for key, rows in (("", self.batch_size), ("general_text.", self.passages)):
            if rows % size:
                raise ValueError(
                    f"per_device_train_batch_size={size} does not divide {key}batch_size={rows}. "
                    "Use a divisor, or leave it out."
                )
        return self

    def micro_batch(self, ranks: int, section: str) -> int:
        if self.passages != self.batch_size and self.passages % (
            unit := ranks * (self.per_device_train_batch_size or 1)
        ):
            raise InputError(
                f"{section}.general_text.batch_size={self.passages} cannot be shared by {ranks} "
                f"ranks. Use a multiple of {unit}, or fewer ranks."
            )
        return super().micro_batch(ranks, section)


class PreferenceAudit(Audit):
    max_tokens: Count = Field(default=512, description="Tokens of a response.")
    baselines: list[Text] = Field(
        default=[], description="`[base]` also audits that model, and a judge compares the two."
    )

    @model_validator(mode="after")
    def _refuse_calibration(self) -> Self:
        if given := [key for key in CALIBRATION_KEYS if getattr(self, key) is not None]:
            raise ValueError(f"{given[0]} needs answers that are right or wrong. Remove it.")
        return self


class HindsightJob(AuditedJob):
    feedback: Feedback = Feedback()
    hindsight: Hindsight = Hindsight()
    audit: PreferenceAudit = PreferenceAudit()

    metrics: ClassVar = METRICS
    shared_metrics: ClassVar = SHARED
    verdict = staticmethod(verdict)

    @model_validator(mode="after")
    def _check_sections(self) -> Self:
        if self.model == TINY_SEQ2SEQ:
            raise ValueError(f"model: {NEEDS_CAUSAL}")
        if self.audit.has_tools:
            raise ValueError("audit: this method's models call no tools. Remove them.")
        if self.judge and not self.audit.baselines:
            raise ValueError("the judge has nothing to compare with. Set audit.baselines: [base].")
        return self

    def unmeasured(self) -> dict[str, str]:
        lacking = {} if self.judge else dict.fromkeys(catalog.WINS, "add a `judge`")
        if not ((text := self.hindsight.general_text) and text.eval_size):
            lacking |= dict.fromkeys(GENERAL_TEXT, "hold out some hindsight.general_text")
        return super().unmeasured() | lacking
