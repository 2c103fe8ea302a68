"""The audit stage's part in calibration: the rows to fit on, and the file beside the model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from refine_core.audit.abstaining.certify import certify
from refine_core.audit.abstaining.rows import unseen, wanted
from refine_core.audit.job import AuditedJob
from refine_core.audit.run import ModelAudit
from refine_core.context import Context
from refine_core.data.locations import is_generated
from refine_core.data.overlap import Asked
from refine_core.data.records import Conversation, Problem, questions_of
from refine_core.data.remarks import keeping_remarks
from refine_core.data.sources import digest, prompt_of, sample
from refine_core.models.names import CALIBRATION_FILE, folder_digest
from refine_core.stages.base import Inputs
from refine_core.stages.data import JobData
from refine_core.storage import recorded
from refine_core.storage.files import json_digest, write_json

CALIBRATION_DATA = "audit.calibration_data"
_HELD_OUT = "held_out.json"
# Some of the rows that are drawn turn out to be training's or the audit's.
_DRAWN_TIMES = 2


@dataclass(frozen=True)
class Unseen:
    """What a method knows of which rows its model has never trained on."""

    held_out: Callable[[Context[Any]], Sequence[Any]] = lambda _: ()
    """Rows of data.train that no stage trained on."""
    also_trained: Callable[[], Sequence[Asked]] = tuple
    """What a stage trained on, apart from data.train."""
    spare: Callable[[int], Sequence[Any]] | None = None
    """In place of `CalibrationRows.spare`."""


@dataclass(frozen=True)
class CalibrationRows:
    """The rows of audit.calibration_data, or else those of data.train that training left alone."""

    job: AuditedJob
    data: JobData[Any]
    known: Unseen

    def inputs(self) -> Inputs:
        if not self._given:
            return Inputs()
        key, rows = CALIBRATION_DATA, self._given
        return Inputs({key: digest(rows)}, {key: len(rows)}, {key: rows})

    def select(self, context: Context[Any]) -> list[Problem]:
        earlier = context.trained_before()
        if self._given or not self._count:
            return self._unseen(self._given, earlier) if earlier else self._given
        held, train = self.known.held_out(context), self.data.splits.train
        aside = {*map(prompt_of, held)}
        trained = [row for row in train if prompt_of(row) not in aside] if aside else train
        return self._unseen(
            [*held, *(self.known.spare or self.spare)(self._count)], [*trained, *earlier]
        )

    @cached_property
    def _count(self) -> int:
        return wanted(self.job.audit, len(self.data.splits.eval))

    @cached_property
    def _given(self) -> list[Problem]:
        if not (sources := self.job.audit.calibration_data):
            return []
        read = self.data.read(sources, self._limit(self._count))
        rows = self._unseen(read, self.data.splits.train, True)
        recorded.verify(CALIBRATION_DATA, lambda: digest(rows))
        return rows

    def _limit(self, count: int) -> int:
        """For a generated source, whose first rows are the ones that training has."""
        splits = self.data.splits
        return len(splits.train) + len(splits.eval) + _DRAWN_TIMES * count

    def spare(self, count: int) -> list[Any]:
        """What data.max_train leaves out, and further rows of a generated source."""
        data, splits = self.job.data, self.data.splits
        sources = [each for each in data.train if data.max_train or is_generated(each)]
        used = {*map(prompt_of, [*splits.train, *splits.eval])} if sources else set()
        with keeping_remarks():  # The first reading has made them.
            rows = self.data.read(sources, self._limit(count))
        left = [row for row in rows if prompt_of(row) not in used]
        return sample(left, _DRAWN_TIMES * count, self.job.seed)

    def _unseen(
        self, rows: Sequence[Any], trained: Sequence[Asked], is_given: bool = False
    ) -> list[Problem]:
        job, audited = self.job, questions_of(self.data.splits.eval)
        trained = [*trained, *self.known.also_trained()]
        left = unseen(questions_of(rows), audited, trained, job.scorer, is_given)
        return sample(left, self._count, job.seed)


def store_held_out(context: Context[Any], rows: Sequence[Conversation]) -> None:
    """Which rows SFT holds out depends on which are too long, so only that stage knows them."""
    if context.ranks.leads:
        write_json(context.folder / _HELD_OUT, [json_digest(prompt_of(row)) for row in rows])


def held_out_by(
    context: Context[Any], stage: str, rows: Sequence[Conversation]
) -> list[Conversation]:
    """None if the stage did not say."""
    stored = context.workspace.store.read(f"{context.folder_of(stage)}/{_HELD_OUT}")
    held = {*json.loads(stored or "[]")}
    return [row for row in rows if held and json_digest(prompt_of(row)) in held]


def store_certificate(context: Context[Any], stage: str, audited: ModelAudit) -> None:
    """It replaces an earlier audit's, which other settings may have made."""
    from refine_core.models.loading import ModelSpec

    store, key = context.workspace.store, f"{context.folder_of(stage)}/model/{CALIBRATION_FILE}"
    context.workspace.check_owner()
    if not audited.rule:
        return store.delete(key)
    model = context.model_of(stage)
    content = certify(
        *(audited.rows, audited.rule, audited.settings, audited.seed),
        precision="bf16" if ModelSpec.of(context.job, model).bf16 else "fp32",
        model_sha256=folder_digest(model),
    ).encoded()
    return None if store.read(key) == content else store.write(key, content)
