"""What the teacher is asked at each stage."""

from collections.abc import Mapping

from refine_core.data.records import Message, Problem
from refine_core.grading.trace import render

_TASKS = {
    "understanding": (
        "In one short paragraph, restate what this problem asks for and what form the answer "
        "must take. Do not calculate anything, and do not solve it. Write only that paragraph."
    ),
    "facts": (
        "List what the problem gives, using the actual numbers, units, variables and constraints "
        "from its text. Write one bullet for each, starting with a dash. Do not derive anything. "
        "Write only the list."
    ),
    "plan": (
        "Write a numbered plan of the steps that would solve this problem. Name each step in "
        "words, and leave all calculation for later. Write only the plan."
    ),
    "think": (
        "Solve the problem by following the notes. Whenever you rely on one of them, cite it "
        "inside your sentence with its bare tag, <understanding>, <facts> or <plan>, as in "
        '"By <facts>, ...". If a note is wrong, say so and correct it. '
        "End with a short answer, and put the result in \\boxed{}."
    ),
    "self_assessment": (
        "The work below is yours. Review it in a few sentences, in the first person, as a "
        "sceptic would: which steps are unchecked, and where could it be wrong? Then rate how "
        "likely the answer is to be right. Give 0 to 2 for a guess or a known flaw, 3 or 4 for "
        "serious doubts, and 5 to 7 for sound work that was not checked another way. Scores of "
        "8 to 10 are rare, and need short, direct work that was verified. Take points off for "
        "hesitation, for each change of approach and for length. End with a line of the form "
        "`Confidence: X/10`, where X is a whole number."
    ),
}
# The task goes first and a short question last: a small teacher would copy a long last paragraph.
_CUES = {
    "understanding": "What does this problem ask for?",
    "facts": "What does this problem give?",
    "plan": "What are the steps, in a few words each?",
    "think": "What is the solution?",
    "self_assessment": "How sure are you of this answer, and why?",
}
_ECHO_WORDS = 10
_PLAIN = "Work through this step by step, and put the result in \\boxed{}."
_SCORE_ONLY = (
    "On a scale from 0 to 10, how likely is the answer to be right? Reply with one whole number."
)


def block_prompt(problem: Problem, blocks: Mapping[str, str], tag: str) -> list[Message]:
    notes = f"Notes so far:\n{render(blocks)}\n\n" if blocks else ""
    return _asked(problem, f"{_TASKS[tag]}\n\nProblem:\n{problem.question}\n\n{notes}{_CUES[tag]}")


def repeats_task(text: str, tag: str) -> bool:
    """Whether a block copies its instructions, which the student will never be given."""
    words, written = _TASKS[tag].split(), " ".join(text.split())
    starts = range(len(words) - _ECHO_WORDS + 1)
    return any(" ".join(words[start : start + _ECHO_WORDS]) in written for start in starts)


def score_prompt(problem: Problem, blocks: Mapping[str, str], review: str) -> list[Message]:
    """The follow-up to a review that gave no score."""
    return [
        *block_prompt(problem, blocks, "self_assessment"),
        {"role": "assistant", "content": review},
        {"role": "user", "content": _SCORE_ONLY},
    ]


def plain_prompt(problem: Problem) -> list[Message]:
    return _asked(problem, f"{problem.question}\n\n{_PLAIN}")


def _asked(problem: Problem, text: str) -> list[Message]:
    return [*problem.prompt[:-1], {"role": "user", "content": text}]
