"""`method: distill`: (the teacher's answers,) training, audit."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from refine_core.audit.run import ModelAudit
from refine_core.context import Context, Summary
from refine_core.data.records import Problem
from refine_core.data.sources import hold_out, prompt_of
from refine_core.errors import InputError, TransientError, excerpt
from refine_core.generation.api_keys import KeyRefusedError
from refine_core.methods.base import Method
from refine_core.methods.distill.answers import ANSWERS, conversation, kept_answers, write_answers
from refine_core.methods.distill.audit import Closeness
from refine_core.methods.distill.settings import DistillJob
from refine_core.models.names import folder_digest
from refine_core.stages.audit import audit_stage
from refine_core.stages.base import Inputs, Stage, model_spec
from refine_core.stages.calibration import Unseen, held_out_by
from refine_core.stages.data import JobData
from refine_core.storage.mirror import is_s3

if TYPE_CHECKING:
    from refine_core.generation.local import TokenGenerator
    from refine_core.stages.dry_run import DryRun

_STAGE, _TEACHER = "distill", "teacher.model"
_OF_ANSWERS = ("scorer", "distill.max_completion_length", "distill.teacher_temperature")
_CHECKED_PROMPTS = 16


class _Recipe:
    def __init__(self, job: DistillJob) -> None:
        self.job, self.data = job, JobData.problems(job, with_gold=False)
        self._closeness: Closeness | None = None

    @cached_property
    def rows(self) -> list[Problem]:
        splits = self.data.splits
        if row := next((p for p in (*splits.train, *splits.eval) if p.tools), None):
            raise InputError(
                f"The row {excerpt(row.id)} has tools, which distillation does not call. Use "
                "`method: sft` or `grpo`, or name the column in the source's ignore_columns."
            )
        return [*splits.train]

    def stages(self) -> list[Stage[Any]]:
        job, reads, is_local = self.job, ("data.train", "teacher"), not self.job.teacher.url
        answers: Stage[Any] = Stage(
            ANSWERS,
            lambda context: write_answers(context, self.rows),
            (*reads, *_OF_ANSWERS, *["precision"] * is_local),
            uses_model=False,
            distributed=is_local,
            inputs=self.inputs,
        )
        training = Stage(
            _STAGE,
            self.train,
            (*reads, _STAGE),
            settings=job.distill,
            inputs=self.inputs,
            dry_run=self.dry_run,
        )
        audit = audit_stage(
            job, self.data, [_STAGE], measure=self.measure, unseen=Unseen(self.held_out)
        )
        audit = replace(audit, reads=(*audit.reads, "teacher"))
        stages = [*[answers] * job.distill.needs_answers, training, audit]
        return [replace(each, by_content=(*each.by_content, _TEACHER)) for each in stages]

    def inputs(self) -> Inputs:
        how, rows = self.job.distill, self.rows
        found = self.data.inputs() | Inputs(self._teacher_hash)
        if how.needs_answers and how.drop_wrong:
            found |= Inputs(graded={"data.train": rows})
        return found

    @cached_property
    def _teacher_hash(self) -> dict[str, str]:
        teacher = self.job.teacher
        files = not (teacher.url or is_s3(teacher.model)) and folder_digest(teacher.model)
        return {_TEACHER: files} if files else {}

    def train(self, context: Context[DistillJob]) -> Summary:
        from refine_core.models.loading import context_length
        from refine_core.stages.distill import train_distill
        from refine_core.stages.sft import train_sft

        job, how, spec = self.job, self.job.distill, model_spec(context, "base")
        if not how.needs_answers:
            return train_distill(context, spec, self.rows, job.teacher, how)
        kept = kept_answers(context, self.rows)
        if how.is_on_policy:
            result = train_distill(context, spec, self.rows, job.teacher, how, kept.rows)
        else:
            result = train_sft(context, spec, kept.rows, how.as_sft(context_length(spec.config)))
        return kept.summary | result

    def held_out(self, context: Context[DistillJob]) -> list[Problem]:
        if (how := self.job.distill).is_on_policy:
            return hold_out(self.rows, how.eval_size, self.job.seed, prompt_of)[1]
        held = held_out_by(context, _STAGE, [conversation(row, "") for row in self.rows])
        ids = {each.id for each in held}
        return [row for row in self.rows if row.id in ids]

    def measure(
        self, context: Context[DistillJob], generator: "TokenGenerator", audited: ModelAudit
    ) -> None:
        """The teacher answers once, for all the audited models."""
        self._closeness = self._closeness or Closeness(context, self.data.splits.eval)
        self._closeness.measure(generator, audited)

    def dry_run(self, check: "DryRun") -> None:
        from refine_core.stages.distill import NEEDS_CAUSAL

        how = self.job.distill
        if _STAGE not in check.open:
            return
        if not how.is_on_policy:
            shown = conversation(self.rows[0], "(the teacher's answer)")
            check.show(_STAGE, check.chat.labelled(shown.messages)[0])
            check.sampling(_STAGE, self.rows, how)
            return
        check.require_causal(NEEDS_CAUSAL)
        check.sampling(_STAGE, self.rows, how)
        teacher = self.job.teacher
        if check.may_ask_servers if teacher.url else not is_s3(teacher.model):
            # The check of the servers reports these, and the stage tries again before it trains.
            with check.faults.caught(), suppress(TransientError, KeyRefusedError):
                self._check_teacher(check)

    def _check_teacher(self, check: "DryRun") -> None:
        from refine_core.models.loading import empty_model
        from refine_core.rollouts.teacher import Completed, LocalTeacher, teacher_of

        job, chat = self.job, check.chat
        teacher = teacher_of(job, job.teacher.model_copy(update={"retries": 0}), chat)
        line = f"teacher: it has the student's vocabulary, and reads {teacher.context:,} tokens"
        if isinstance(teacher, LocalTeacher):
            size = sum(weight.numel() for weight in empty_model(teacher.spec).parameters())
            size *= 2 if teacher.spec.bf16 else 4
            line += f". Its {size / 1e9:,.1f} GB of weights are not in the memory estimate"
        check.lines.append(line)
        longest = sorted(self.rows, key=lambda row: len(str(row.prompt)))[-_CHECKED_PROMPTS:]
        asked = [Completed(p.prompt, chat.encode(chat.render(p.prompt)), []) for p in longest]
        sizes = [len(each.teacher[0]) for each in teacher.pair(asked)]
        size, row = max(zip(sizes, longest, strict=True), key=lambda pair: pair[0])
        cause = (
            f"the prompt with id {excerpt(row.id)} has {size} tokens, and the teacher reads "
            f"{teacher.context}"
        )
        if size >= teacher.context:
            raise InputError(f"data.train: {cause}. Shorten or remove it.")
        if size + job.distill.max_completion_length > teacher.context:
            check.warnings.append(
                f"{_STAGE}: {cause}, so the end of a long completion would teach nothing. "
                f"Lower {_STAGE}.max_completion_length to {teacher.context - size}."
            )


DISTILL = Method(
    DistillJob, lambda job: _Recipe(job).stages(), Path(__file__).with_name("distill.yaml")
)
