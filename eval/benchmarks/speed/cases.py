"""What both sides are given to do."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

from refine_core.config.job import Source
from refine_core.data.layouts.preferences import PreferenceReader
from refine_core.data.layouts.problems import read_problem
from refine_core.data.records import Preference
from refine_core.data.sources import load_training, sample
from refine_core.data.synthetic import arithmetic
from refine_core.errors import InputError

# The middle of each quarter of GSM8K's questions, in SmolLM2's tokens.
_QUESTION_TOKENS = (38, 50, 62, 85)
_SOLUTION_TOKENS = (55, 135, 75, 105, 190)
# The same of the dialogues and the answers in HH-RLHF's harmless-base.
_DIALOGUE_TOKENS = (11, 48, 103, 210)
_REPLY_TOKENS = (19, 53, 31, 9, 98)


@dataclass(frozen=True)
class Case:
    method: Literal["grpo", "sft", "ppo", "dpo"]
    prompts: int
    samples: int = 1
    new_tokens: int = 128
    ends: bool = False
    """Whether an answer may end before that."""
    question_tokens: int | None = None
    lengths: tuple[tuple[int, ...], tuple[int, ...]] = (_QUESTION_TOKENS, _SOLUTION_TOKENS)
    """The tokens of the built-in questions and of their answers, each taken in turn."""

    @property
    def rows(self) -> int:
        return self.prompts * self.samples


CASES = {
    "standard": Case("grpo", 4, 8),
    "natural": Case("grpo", 2, 8, 256, ends=True),
    "long-prompts": Case("grpo", 1, 4, 32, question_tokens=1000),
    "long-answers": Case("grpo", 1, 2, 1000),
    "sft": Case("sft", 16),
    "ppo": Case("ppo", 8, new_tokens=64),
    "dpo": Case("dpo", 8, lengths=(_DIALOGUE_TOKENS, _REPLY_TOKENS)),
    "dpo-long-answers": Case("dpo", 8),
}


def exchanges(case: Case, tokenizer: Any, data: str | None) -> list[tuple[str, ...]]:
    """Questions with their solutions, or for DPO with a better and a worse answer.

    A case that sets the questions' length takes no data.
    """
    if data and not case.question_tokens:
        given = sample(_rows_of(Source(path=data), case), case.prompts, 0)
        if len(given) < case.prompts:
            raise InputError(f"{data} has {len(given)} rows. Give at least {case.prompts}.")
        return given
    rows = iter(arithmetic.word_problems("train", 400, 0))

    def text(column: str, tokens: int) -> str:
        ids: list[int] = []
        while len(ids) < tokens:
            ids += tokenizer.encode(f" {next(rows)[column]}", add_special_tokens=False)
        return str(tokenizer.decode(ids[-tokens:]).strip())

    asked, answered = map(cycle, case.lengths)
    return [
        (
            text("question", case.question_tokens or next(asked)),
            *(text("solution", next(answered)) for _ in range(2 if case.method == "dpo" else 1)),
        )
        for _ in range(case.prompts)
    ]


def _rows_of(source: Source, case: Case) -> list[tuple[str, ...]]:
    if case.method != "dpo":
        problems = load_training(source, read_problem, 0)
        return [(p.question, p.solution or p.gold or "") for p in problems]
    records: list[Preference] = load_training(source, PreferenceReader(strict=True), 0)
    return [
        ("\n\n".join(turn["content"] for turn in each.prompt), *(a.text for a in each.pairs[0]))
        for each in records
    ]


def alternating(completions: list[Any], **_: Any) -> list[float | None]:
    """No group ties, so no row can be left out."""
    return [float(place % 2) for place in range(len(completions))]
