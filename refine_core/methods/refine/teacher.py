"""Traces from a teacher, written one block at a time."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from refine_core.data.math.boxes import last_box
from refine_core.data.records import Problem, Response
from refine_core.errors import InputError
from refine_core.generation.generator import Completion, Generator, Prompt, Sampling
from refine_core.grading import trace
from refine_core.grading.grader import Grade, grade_all
from refine_core.grading.scorers import AUTO
from refine_core.methods.refine import prompts
from refine_core.methods.refine.debias import debias
from refine_core.methods.refine.settings import Traces
from refine_core.methods.refine.traces import Trace

logger = logging.getLogger(__name__)

_SCORE_TOKENS = 24
_REFUSED = "request refused"
_BARE_SCORE = re.compile(r"[^\d-]*(10|\d)(?: ?(?:/|out of) ?10)?\D*")


@dataclass
class _Draft:
    problem: Problem
    blocks: dict[str, str] = field(default_factory=dict)
    fault: str | None = None
    """Set once no further call could help the trace or the debiasing."""
    verdict: str | None = None


@dataclass(frozen=True)
class Teacher:
    generator: Generator
    settings: Traces
    seed: int
    scorer: str = AUTO
    is_retry: bool = False
    """The stage can do without a retry, so it is no error if all its requests are refused."""

    def six_block_traces(self, problems: Sequence[Problem]) -> list[Trace]:
        """Wrong solutions are assessed too: debiasing needs the scores of all traces."""
        drafts = self._notes(problems)
        self._solve(drafts)
        self._assess(drafts)
        traces = [_finished(draft) for draft in drafts]
        return _debiased(traces, self.settings.alpha)

    def solved_with_hints(
        self, problems: Sequence[Problem], questions: Sequence[str]
    ) -> list[str | None]:
        """For problems that it failed: the unassessed trace, if the hinted question is solved.

        It must first fail once more without the hint, or a lucky try would pass for reliance.
        """
        again = replace(self, seed=self.seed + 1, is_retry=True)
        drafts = again._notes(problems)
        controls = [replace(draft, blocks={**draft.blocks}) for draft in drafts]
        again._solve(controls)
        for draft, control, question in zip(drafts, controls, questions, strict=True):
            draft.problem = replace(draft.problem, question=question)
            draft.fault = None if control.verdict == "wrong" else "needs no hint"
        again._solve(drafts)
        return [trace.render(d.blocks) if d.verdict == "correct" else None for d in drafts]

    def _notes(self, problems: Sequence[Problem]) -> list[_Draft]:
        drafts = [_Draft(problem) for problem in problems]
        for tag in trace.CITABLE:
            for draft, reply in self._ask_block(drafts, tag):
                draft.blocks[tag] = _body(reply.text, tag)
                if reply.truncated or not draft.blocks[tag]:
                    draft.fault = f"{tag} {'cut off' if reply.truncated else 'empty'}"
        return drafts

    def plain_traces(self, problems: Sequence[Problem]) -> list[Trace]:
        asked = [prompts.plain_prompt(problem) for problem in problems]
        replies = self._ask(asked, "solutions", self.settings.max_tokens, thinking=True)
        traces = []
        for p, reply, grade in zip(
            problems, replies, _grades(problems, replies, self.scorer), strict=True
        ):
            verdict = "wrong" if reply.truncated else grade.verdict
            dropped = "solution cut off" if reply.truncated else _DROPPED[verdict]
            if reply.refusal:
                verdict, dropped = "unscored", _REFUSED
            traces.append(Trace(p.id, p.question, p.gold, reply.whole, dropped, verdict == "wrong"))
        return traces

    def _solve(self, drafts: Sequence[_Draft]) -> None:
        solved = self._ask_block(drafts, "think")
        grades = _grades(
            [draft.problem for draft, _ in solved], [reply for _, reply in solved], self.scorer
        )
        for (draft, reply), grade in zip(solved, grades, strict=True):
            text = trace.without_tags(reply.text).strip()
            box = f"\\boxed{{{grade.extracted}}}"
            if reply.reasoning:
                draft.blocks["think"] = trace.without_tags(reply.reasoning).strip()
                draft.blocks["final_answer"] = text if last_box(text) else f"{text}\n{box}".strip()
            else:  # A teacher with no thinking mode: its whole reply is the derivation.
                draft.blocks |= {"think": text, "final_answer": box}
            draft.verdict = grade.verdict
            if reply.truncated or grade.extracted is None:
                draft.verdict = "wrong"
                draft.fault = "solution cut off" if reply.truncated else "no answer"
                del draft.blocks["final_answer"]

    def _assess(self, drafts: Sequence[_Draft]) -> None:
        unrated = []
        for draft, reply in self._ask_block(drafts, "self_assessment"):
            review = draft.blocks["self_assessment"] = _body(reply.text, "self_assessment")
            if reply.truncated or not review:
                draft.fault = f"self_assessment {'cut off' if reply.truncated else 'empty'}"
            elif not trace.CONFIDENCE.search(review):
                unrated.append(draft)
        asked = [
            prompts.score_prompt(d.problem, _before(d.blocks), d.blocks["self_assessment"])
            for d in unrated
        ]
        for draft, reply in zip(unrated, self._ask(asked, "scores", _SCORE_TOKENS), strict=True):
            if not reply.truncated and (score := _BARE_SCORE.fullmatch(reply.text)):
                draft.blocks["self_assessment"] += f"\nConfidence: {score[1]}/10"

    def _ask_block(self, drafts: Sequence[_Draft], tag: str) -> list[tuple[_Draft, Completion]]:
        live, solving = [draft for draft in drafts if not draft.fault], tag == "think"
        asked = [prompts.block_prompt(draft.problem, draft.blocks, tag) for draft in live]
        limit = self.settings.max_tokens if solving else self.settings.block_tokens
        pairs = list(zip(live, self._ask(asked, tag, limit, thinking=solving), strict=True))
        for draft, reply in pairs:
            if reply.refusal:
                draft.fault = _REFUSED
            # Reasoning may rightly quote the task to itself.
            elif prompts.repeats_task(reply.text, tag):
                draft.fault = f"{tag} repeats the instructions"
        return [(draft, reply) for draft, reply in pairs if not draft.fault]

    def _ask(
        self, asked: Sequence[Prompt], what: str, limit: int, thinking: bool = False
    ) -> list[Completion]:
        """One refused request, say for its length, costs only its own problem."""
        sampling = Sampling(
            limit, self.settings.temperature, seed=self.seed, thinking=thinking, skip_refused=True
        )
        replies = self.generator.generate(asked, sampling, f"teacher, {what}") if asked else []
        if refusals := [reply.refusal for reply in replies if reply.refusal]:
            # Only some traces need a separate score, so the others can do without.
            if len(refusals) == len(replies) and what != "scores" and not self.is_retry:
                raise InputError(refusals[0])
            logger.warning(
                f"teacher, {what}: {len(refusals)} of {len(replies)} refused. {refusals[0]}"
            )
        return replies


_DROPPED: dict[str | None, str | None] = {
    "correct": None,
    "wrong": "wrong answer",
    "unscored": "unscored",
}


def _grades(problems: Sequence[Problem], replies: Sequence[Completion], scorer: str) -> list[Grade]:
    """Grade replies as ordinary text: a citation would make them look like broken traces."""
    texts = [trace.SIX_BLOCK_SIGN.sub(" ", reply.whole) for reply in replies]
    return grade_all([*map(Response.to, problems, texts)], scorer=scorer)


def _before(blocks: dict[str, str]) -> dict[str, str]:
    return {tag: body for tag, body in blocks.items() if tag != "self_assessment"}


def _body(reply: str, tag: str) -> str:
    """The block's text, also if the teacher wrapped it in tags or repeated earlier blocks."""
    body = trace.find_blocks(reply).get(tag, reply)
    return trace.without_tags(body.strip().removeprefix(f"<{tag}>")).strip()


def _finished(draft: _Draft) -> Trace:
    problem, text = draft.problem, trace.render(draft.blocks)
    score = None if draft.fault else trace.stated_score(draft.blocks["self_assessment"])
    dropped = (
        draft.fault
        or _DROPPED[draft.verdict]
        or ("no score" if score is None else None)
        or (None if trace.read_structure(text).well_formed else "malformed")
    )
    hard = draft.verdict == "wrong"
    return Trace(
        problem.id, problem.question, problem.gold, text, dropped, hard, original_score=score
    )


def _debiased(traces: list[Trace], alpha: float) -> list[Trace]:
    scores = {i: t.original_score for i, t in enumerate(traces) if t.original_score is not None}
    kept = [i for i in scores if not traces[i].dropped]
    new_scores = debias([scores[i] for i in kept], list(scores.values()), alpha)
    result = list(traces)
    for i, score in zip(kept, new_scores, strict=True):
        text = trace.with_score(traces[i].response, score)
        result[i] = replace(traces[i], response=text, score=score)
    return result
