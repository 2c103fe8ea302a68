"""How close each audited model is to the teacher, on the audit's prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING

from refine_core.audit.run import ModelAudit
from refine_core.audit.scored import by_id
from refine_core.config.ranks import Ranks
from refine_core.context import Context
from refine_core.data.columns.code_tests import CODE_SCORER
from refine_core.data.records import Problem
from refine_core.errors import TransientError
from refine_core.generation.api_keys import KeyRefusedError
from refine_core.generation.generator import Completion, Sampling
from refine_core.grading.grader import Grade, grade_all
from refine_core.grading.scorers import AUTO, scorer_for
from refine_core.methods.distill.answers import conversation, fault_of, grades_of
from refine_core.methods.distill.settings import DistillJob
from refine_core.stages.sampling import open_teacher
from refine_core.storage.journal import Journal
from refine_core.user_code.functions import is_own

if TYPE_CHECKING:
    from refine_core.generation.chat import Chat
    from refine_core.generation.local import TokenGenerator
    from refine_core.rollouts.teacher import Teacher


@dataclass(frozen=True)
class Closeness:
    """All ranks measure together. A problem's first sample carries what is measured once."""

    context: Context[DistillJob]
    problems: Sequence[Problem]

    def measure(self, generator: "TokenGenerator", audited: ModelAudit) -> None:
        audited.found.explain(["teacher_accuracy"], "the scorer judges none of its answers")
        self._add_kl(generator, audited)
        generator.close()  # The teacher needs the room that vLLM took.
        journal = generator.journal
        if self.context.job.teacher.url:  # A server would give each rank other answers.
            if not self.context.ranks.leads:
                return
            journal = replace(journal, ranks=Ranks())
        self._add_agreement(audited)
        self._add_loss(generator, audited, journal)

    @cached_property
    def _asked(self) -> list[Problem]:
        return [replace(p, question=self.context.job.audit.question(p)) for p in self.problems]

    @cached_property
    def _replies(self) -> list[Completion]:
        """The teacher's, with the audit's settings, but random numbers of its own."""
        job = self.context.job
        sampling = replace(job.audit.sampling((job.seed + 1) % 2**32), skip_refused=True)
        with open_teacher(self.context, job.teacher) as teacher:
            return teacher.generate([p.prompt for p in self._asked], sampling, "teacher's answers")

    @cached_property
    def _grades(self) -> list[Grade]:
        job = self.context.job
        return grades_of(self.problems, self._replies, job.scorer, job.audit.rules)

    def _add_agreement(self, audited: ModelAudit) -> None:
        """Each response is graded with the teacher's final answer for its gold."""
        scorer, finals, causes = self.context.job.scorer, {}, Counter[str]()
        samples = by_id(audited.rows)
        for problem, reply, grade in zip(self.problems, self._replies, self._grades, strict=True):
            own = samples[str(problem.id)]
            if grade.verdict != "unscored":
                own[0].note(teacher_accuracy=grade.verdict == "correct")
            if is_own(scorer) or scorer == CODE_SCORER:
                causes[f"the scorer {scorer} reads no final answer"] += len(own)
            elif fault := fault_of(reply):
                causes[f"the teacher's answer is {fault}"] += len(own)
            elif final := _final_answer(problem, reply, grade, scorer):
                finals[str(problem.id)] = final
            else:
                causes["the teacher gave no final answer"] += len(own)
        rows = [row for row in audited.rows if row.id in finals]
        regolded = [replace(row.response, gold=finals[row.id], columns={}) for row in rows]
        for row, grade in zip(rows, grade_all(regolded, scorer=scorer), strict=True):
            is_scored = grade.verdict != "unscored"
            row.note(teacher_agreement=grade.verdict == "correct" if is_scored else None)
        name = "teacher_agreement"
        audited.found.leave_out(name, causes, len(audited.rows), [name])

    def _add_loss(self, generator: "TokenGenerator", audited: ModelAudit, journal: Journal) -> None:
        """An answer that was cut off is scored without an end token."""
        from refine_core.models.labels import label_count
        from refine_core.models.logprobs import label_logprobs

        rows = {}
        for problem, reply in zip(self._asked, self._replies, strict=True):
            [(ids, labels)] = generator.chat.labelled(conversation(problem, reply.whole).messages)
            end = min(generator.context, len(ids) - reply.truncated)
            if reply.whole.strip() and label_count(row := (ids[:end], labels[:end])):
                rows[str(problem.id)] = row
        found = label_logprobs(
            generator.model, [*rows.values()], 1, "teacher's answers scored", journal
        )
        losses = {id_: -fmean(own) for id_, own in zip(rows, found, strict=True)}
        audited.found.explain(["teacher_loss"], "the teacher gave no answer")
        for id_, [first, *_] in by_id(audited.rows).items():
            first.note(teacher_loss=losses.get(id_))

    def _add_kl(self, generator: "TokenGenerator", audited: ModelAudit) -> None:
        """On an answer of its own at temperature 1: the audit's may be greedy, and is only text."""
        import torch

        from refine_core.models.logprobs import like_lengths
        from refine_core.rollouts.teacher import Completed, LocalTeacher
        from refine_core.training.algorithms.distill import (
            Divergence,
            ExactDivergence,
            SampledDivergence,
        )

        job, chat = self.context.job, generator.chat
        if not (teacher := self._teacher(chat, audited)):
            return
        prompts = [chat.encode(chat.render(each.prompt)) for each in self._asked]
        sampling = Sampling(job.audit.max_tokens, 1.0, seed=job.seed)
        drawn = generator.sample(prompts, sampling, "answers for teacher_kl", logprobs=False)
        rows = [
            Completed(problem.prompt, ids, own.ids)
            for problem, ids, own in zip(self._asked, prompts, drawn, strict=True)
        ]
        model = generator.model
        divergence: Divergence = SampledDivergence()
        if isinstance(teacher, LocalTeacher):
            divergence = ExactDivergence(teacher, teacher.load())

        @torch.no_grad()
        def compute(batch: list[int], advance: Callable[[float], None]) -> list[float | None]:
            pairs = teacher.pair([rows[i] for i in batch])
            kl_N = divergence(model, read := [x for x in pairs if x.labels])[0].kl_N
            parts = iter(kl_N.split([x.labels for x in read]) if read else ())
            advance(len(batch))
            return [float(next(parts).mean()) if x.labels else None for x in pairs]

        whole, title = [row.prompt + row.completion for row in rows], "teacher_kl"
        found = generator.journal.open([title, whole]).work(like_lengths(whole), compute, title)
        audited.found.explain(["teacher_kl"], "no prompt fits the teacher's context")
        samples = by_id(audited.rows)
        for problem, kl in zip(self.problems, found, strict=True):
            samples[str(problem.id)][0].note(teacher_kl=kl)

    def _teacher(self, student: "Chat", audited: ModelAudit) -> "Teacher | None":
        """`mode: answers` takes any teacher, and a server may refuse vLLM's routes in any way."""
        from refine_core.generation.chat import Seq2SeqChat
        from refine_core.rollouts.teacher import UnfitTeacherError, teacher_of
        from refine_core.stages.distill import await_teacher

        job, cause = self.context.job, "it needs a causal model"
        if job.distill.is_on_policy:
            return await_teacher(job, job.teacher, student)
        try:
            if not isinstance(student, Seq2SeqChat):
                return teacher_of(job, job.teacher, student)
        except UnfitTeacherError as error:
            cause = error.cause
        except (KeyRefusedError, TransientError) as error:
            if not job.teacher.url:
                raise
            cause = f"the server scored no tokens ({error})"
        audited.found.explain(["teacher_kl"], cause)
        return None


def _final_answer(problem: Problem, reply: Completion, grade: Grade, scorer: str) -> str | None:
    """Without a gold, the grader looks only for a number. A label or JSON is the whole reply."""
    text = reply.text.strip()
    if problem.gold is not None or scorer == "math":
        return grade.extracted
    kind = scorer_for(text, problem.question) if scorer == AUTO else scorer
    is_whole = kind == "json" or scorer != AUTO or (kind == "label" and not grade.extracted)
    return text if is_whole else grade.extracted
