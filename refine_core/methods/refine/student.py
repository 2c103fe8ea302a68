"""Confidence labels from how the warmed-up student does on problems that it has not seen."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from refine_core.data.records import Problem, Response
from refine_core.generation.chat import Chat
from refine_core.generation.generator import Sampling
from refine_core.generation.local import TokenGenerator
from refine_core.grading.grader import grade_all
from refine_core.methods.refine import solutions
from refine_core.methods.refine.settings import RefineJob
from refine_core.methods.refine.traces import Trace
from refine_core.models.labels import IGNORED, Labelled
from refine_core.models.logprobs import label_logprobs

logger = logging.getLogger(__name__)

_TEMPERATURE = 0.6
_LIKELY = 0.5
_DECISIVE = re.compile(r"[\d+*/×÷^-]")


def solution_traces(
    student: TokenGenerator, problems: Sequence[Problem], job: RefineJob
) -> list[Trace]:
    faults = solutions.faults(problems, job.six_blocks, job.scorer)
    sound = [problem for problem, fault in zip(problems, faults, strict=True) if not fault]
    chances = iter(_chances(student, sound, job, sound))
    traces = []
    for p, fault in zip(problems, faults, strict=True):
        chance = None if fault else next(chances)
        score = None if chance is None or not job.six_blocks else round(10 * chance)
        traces.append(
            Trace(
                p.id,
                p.question,
                p.gold,
                solutions.write_trace(p, job.six_blocks, score),
                dropped=fault or ("unscored" if chance is None else None),
                hard=chance is not None and chance < _LIKELY,
                score=score,
                chance=chance,
            )
        )
    return traces


def solved_with_hints(
    student: TokenGenerator, job: RefineJob, problems: Sequence[Problem], questions: Sequence[str]
) -> list[str | None]:
    """Each problem's trace, if the student more likely than not solves its hinted question."""
    asked = [replace(p, question=q) for p, q in zip(problems, questions, strict=True)]
    return [
        solutions.write_trace(problem, True) if (chance or 0) >= _LIKELY else None
        for problem, chance in zip(problems, _chances(student, problems, job, asked), strict=True)
    ]


def _chances(
    student: TokenGenerator, problems: Sequence[Problem], job: RefineJob, asked: Sequence[Problem]
) -> Sequence[float | None]:
    """`asked` are the same problems as the student is shown them."""
    if job.traces.label == "pass_rate":
        return pass_rates(student, asked, job)
    # Words are given to the student, so an answer that they give away would always look certain.
    numeric = [
        bool(re.search(r"\d", p.gold or "") and re.search(r"\d", p.solution or ""))
        for p in problems
    ]
    worded = [p for p, is_numeric in zip(asked, numeric, strict=True) if not is_numeric]
    if worded:
        logger.info(
            f"traces: {len(worded)} solutions do not end in a number, and get a pass rate instead"
        )
    rates = iter(pass_rates(student, worded, job) if worded else ())
    rest = list(compress(zip(problems, asked, strict=True), numeric))
    exact = iter(probabilities(student, rest, job) if rest else ())
    return [next(exact if is_numeric else rates) for is_numeric in numeric]


def pass_rates(
    student: TokenGenerator, problems: Sequence[Problem], job: RefineJob
) -> Sequence[float | None]:
    """The share of right answers among the scored tries, or None if none is scored."""
    count = job.traces.samples
    tries = [problem for problem in problems for _ in range(count)]
    sampling = Sampling(job.traces.max_tokens, _temperature(job), seed=job.seed)
    replies = student.generate([problem.prompt for problem in tries], sampling, "student's tries")
    pairs = zip(tries, replies, strict=True)
    grades = grade_all([Response.to(p, reply.whole) for p, reply in pairs], scorer=job.scorer)
    rates = []
    for start in range(0, len(grades), count):
        verdicts = [grade.verdict for grade in grades[start : start + count]]
        scored = count - verdicts.count("unscored")
        rates.append(verdicts.count("correct") / scored if scored else None)
    return rates


def probabilities(
    student: TokenGenerator, problems: Sequence[tuple[Problem, Problem]], job: RefineJob
) -> Sequence[float | None]:
    """The probability of the solution's numbers and operators and of its answer, given its words.

    The answer's own probability would be near 1, since it is copied from the solution. This takes
    one forward pass, but gives no credit for other right routes.
    """
    rows = [_decisive_tokens(student.chat, p, job.six_blocks, asked) for p, asked in problems]
    temperature = max(_temperature(job), 1e-3)
    logprobs = label_logprobs(
        student.model, rows, temperature, "student's chances", student.journal
    )
    return [math.exp(sum(row)) for row in logprobs]


def _temperature(job: RefineJob) -> float:
    return _TEMPERATURE if job.traces.temperature is None else job.traces.temperature


def _decisive_tokens(chat: Chat, problem: Problem, six_blocks: bool, shown: Problem) -> Labelled:
    text = solutions.write_trace(problem, six_blocks)
    start = text.index("\n", text.index("<think>")) if six_blocks else 0
    text = text.partition("</final_answer>")[0]
    answer_start = text.rfind("boxed{") + len("boxed{")
    answer = range(answer_start, answer_start + len(problem.gold or ""))
    asked = chat.render(shown.prompt)
    opening, found, _ = chat.format.write(asked, text)[1].partition(text)
    prompt = chat.encode(asked + opening.rstrip(" ") if found else asked)
    encoded = chat.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    untagged = text.replace("</think>", " " * len("</think>"))
    labels = [
        token
        if (begin >= start and _DECISIVE.search(untagged, begin, end)) or end - 1 in answer
        else IGNORED
        for token, (begin, end) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    return prompt + list(encoded.input_ids), [IGNORED] * len(prompt) + labels
