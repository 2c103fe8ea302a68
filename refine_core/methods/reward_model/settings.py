"""The settings of `method: reward_model`."""

from dataclasses import replace
from typing import ClassVar, Self

from pydantic import Field, model_validator

from refine_core.audit.job import AuditedJob
from refine_core.audit.report.schema import Report
from refine_core.audit.settings import Audit
from refine_core.config.job import Text
from refine_core.config.reward_model import RewardTraining
from refine_core.methods.reward_model.metrics import METRICS, SHARED, verdict

STAGE = "reward_model"
_AUDIT_KEYS = ("baselines", "group_by", "max_error", "gates")


class PairAudit(Audit):
    baselines: list[Text] = Field(
        default=[], description="Also audit `base`, if that is a reward model already."
    )

    @model_validator(mode="after")
    def _refuse_what_needs_a_reply(self) -> Self:
        for key, field in Audit.model_fields.items():
            if key not in _AUDIT_KEYS and getattr(self, key) != field.default:
                raise ValueError(
                    f"{key} is for models that write answers, and a reward model only scores "
                    f"them. Remove it. This audit takes {', '.join(_AUDIT_KEYS)}."
                )
        return self


class RewardModelJob(AuditedJob):
    reward_model: RewardTraining = RewardTraining()
    audit: PairAudit = PairAudit()

    metrics: ClassVar = METRICS
    shared_metrics: ClassVar = SHARED
    verdict = staticmethod(verdict)

    @classmethod
    def describe(cls, report: Report) -> Report:
        """A prompt's pairs are not repeated runs."""
        return super().describe(replace(report, over_runs={}))

    @model_validator(mode="after")
    def _refuse_graders(self) -> Self:
        if key := "judge" if self.judge else "scorer" if self.scorer != "auto" else None:
            raise ValueError(
                f"a reward model is audited on the labels of its pairs, and takes no `{key}`. "
                "Remove it."
            )
        return self
