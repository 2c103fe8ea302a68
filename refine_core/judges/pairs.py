"""A judge's verdicts on pairs of answers, each asked in both orders."""

from collections.abc import Sequence
from dataclasses import dataclass

from refine_core.generation.generator import Completion, Prompt
from refine_core.judges.judge import Judge
from refine_core.judges.prompts import Criterion, pair_prompt
from refine_core.judges.verdicts import Pair, pair_verdict


@dataclass(frozen=True)
class Judged:
    replies: tuple[Completion, Completion]
    """To the pair as given, and swapped."""

    @property
    def refused(self) -> bool:
        return any(reply.refusal for reply in self.replies)

    @property
    def pair(self) -> Pair | None:
        """None unless both replies hold a verdict."""
        as_given, swapped = map(pair_verdict, self.replies)
        return Pair(as_given, swapped) if as_given and swapped else None


def judge_pairs(
    judge: Judge, criterion: Criterion, pairs: Sequence[tuple[Prompt, str, str]]
) -> list[Judged]:
    """Each pair is a request and two answers to it."""
    prompts = [
        pair_prompt(criterion, request, *order)
        for request, one, other in pairs
        for order in ((one, other), (other, one))
    ]
    replies = judge.ask(prompts, f"judge of {criterion}")
    return [Judged(both) for both in zip(replies[::2], replies[1::2], strict=True)]
