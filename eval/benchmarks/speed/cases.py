"""What both sides are given to do."""

from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_problem
from refine_core.data.sources import load_training, sample
from refine_core.data.synthetic import arithmetic
from refine_core.errors import InputError

# The middle of each quarter of GSM8K's questions, in SmolLM2's tokens.
_QUESTION_TOKENS = (38, 50, 62, 85)
_SOLUTION_TOKENS = (55, 135, 75, 105, 190)


@dataclass(frozen=True)
class Case:
    method: Literal["grpo", "sft", "ppo"]
    prompts: int
    samples: int = 1
    new_tokens: int = 128
    ends: bool = False
    """Whether an answer may end before that."""
    question_tokens: int | None = None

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
}


def exchanges(case: Case, tokenizer: Any, data: str | None) -> list[tuple[str, str]]:
    """Questions with their solutions. A case that sets the questions' length takes no data."""
    if data and not case.question_tokens:
        problems = sample(load_training(Source(path=data), read_problem, 0), case.prompts, 0)
        if len(problems) < case.prompts:
            raise InputError(f"{data} has {len(problems)} rows. Give at least {case.prompts}.")
        return [(p.question, p.solution or p.gold or "") for p in problems]
    rows = iter(arithmetic.word_problems("train", 400, 0))

    def text(column: str, tokens: int) -> str:
        ids: list[int] = []
        while len(ids) < tokens:
            ids += tokenizer.encode(f" {next(rows)[column]}", add_special_tokens=False)
        return str(tokenizer.decode(ids[-tokens:]).strip())

    lengths = zip(range(case.prompts), cycle(_QUESTION_TOKENS), cycle(_SOLUTION_TOKENS))
    return [
        (text("question", case.question_tokens or asked), text("solution", answered))
        for _, asked, answered in lengths
    ]


def alternating(completions: list[Any], **_: Any) -> list[float | None]:
    """No group ties, so no row can be left out."""
    return [float(place % 2) for place in range(len(completions))]
