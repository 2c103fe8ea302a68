"""A served judge as a reward."""

from collections.abc import Sequence

from refine_core.data.records import Problem
from refine_core.errors import InputError, excerpt
from refine_core.generation.connect import connect
from refine_core.generation.generator import Sampling
from refine_core.judges.prompts import rating_prompt
from refine_core.judges.settings import JudgeSettings
from refine_core.judges.verdicts import rating_verdict


class Rater:
    """Its replies are not cached, since a sampled completion hardly ever comes again."""

    def __init__(self, settings: JudgeSettings, rubric: str) -> None:
        self._settings, self._rubric = settings, rubric
        self._has_rated = False

    def rate(self, problems: Sequence[Problem], texts: Sequence[str]) -> list[float | None]:
        """From 0 to 1, or None where the reply holds no rating."""
        own = self._settings
        prompts = [
            rating_prompt(self._rubric, problem.prompt, text, problem.gold)
            for problem, text in zip(problems, texts, strict=True)
        ]
        with connect(own) as generator:
            sampling = Sampling(own.max_tokens, own.temperature, skip_refused=True)
            replies = generator.generate(prompts, sampling)
        ratings = [rating_verdict(reply) for reply in replies]
        self._has_rated |= any(rating is not None for rating in ratings)
        if not self._has_rated and all(reply.refusal for reply in replies):
            raise InputError(f"The judge refused every prompt. {excerpt(replies[0].refusal, 600)}")
        return ratings
