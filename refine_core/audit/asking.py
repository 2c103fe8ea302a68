"""Getting a model's responses as the audit's settings say."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from refine_core.audit.abstaining.calibrator import Features, token_features
from refine_core.audit.episodes import LiveRewards, Played, play_all, response_of
from refine_core.audit.settings import Audit
from refine_core.data.records import Problem, Response
from refine_core.generation.generator import Completion, Generator
from refine_core.telemetry import meter


class Answers(NamedTuple):
    responses: list[Response]
    of_tokens: list[Features]
    """What each one's token probabilities tell."""
    played: list[Played]
    """Each one's episode, if there are tools."""


@dataclass(frozen=True)
class Asker:
    generator: Generator
    settings: Audit
    logprobs: bool = False
    skip_refused: bool = False
    """Whether a prompt that is too long leaves its response with a fault, or raises."""

    def ask(
        self, problems: Sequence[Problem], seed: int, title: str, rewards: LiveRewards | None = None
    ) -> Answers:
        generator, settings = self.generator, self.settings
        if settings.has_tools or any(problem.tools for problem in problems):
            played = play_all(generator, problems, settings, seed, title, rewards, self.logprobs)
            responses = [*map(response_of, problems, played)]
            return Answers(responses, [each["token_features"] for each in played], played)
        prompts = [settings.prompt(problem) for problem in problems]
        sampling = replace(settings.sampling(seed), skip_refused=self.skip_refused)
        with meter.phase("sample"):
            replies = generator.generate(prompts, sampling, title, self.logprobs)
        of_tokens = [token_features(each.logprobs) for each in replies]
        return Answers([*map(_response, problems, replies)], of_tokens, [])


def _response(problem: Problem, reply: Completion) -> Response:
    said = {name: getattr(reply, name) for name in ("reasoning", "tokens", "truncated")}
    return Response.to(problem, reply.text, fault=reply.refusal, **said)
