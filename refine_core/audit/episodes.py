"""Responses that are whole episodes with tools, played as training plays them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from typing import Any

from refine_core.audit.abstaining.calibrator import token_features
from refine_core.audit.scored import Scored
from refine_core.audit.settings import Audit
from refine_core.config.tools import ToolUse
from refine_core.data.records import Problem, Response
from refine_core.errors import TransientError
from refine_core.generation.generator import split_reasoning
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.play import play
from refine_core.rollouts.players import EndpointPlayer, Player, TokenPlayer
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.telemetry import meter
from refine_core.user_code.functions import code_digest

_OUTAGE_PROBLEMS = 2
"""One problem whose episodes all fail may only be a bad row."""

LiveRewards = Callable[[Sequence[Episode]], Sequence[Mapping[str, float | None]]]
"""The rewards that need an episode's environment, which is reset for the next batch."""
Played = dict[str, Any]
"""What is kept of an episode, as JSON."""


def play_all(
    generator: Any,
    problems: Sequence[Problem],
    settings: Audit,
    seed: int,
    title: str | None,
    rewards: LiveRewards | None = None,
    logprobs: bool = False,
) -> list[Played]:
    """The ranks share the batches, and a stopped audit keeps the episodes that are whole."""
    toolbox, sampling = Toolbox(settings), settings.sampling(seed)
    is_local = hasattr(generator, "chat")
    player: Player = EndpointPlayer(generator)
    if is_local:
        player = TokenPlayer(generator, logprobs=logprobs, raw=logprobs)

    def compute(batch: list[int], advance: Callable[[float], None]) -> list[Played]:
        episodes = toolbox.start([problems[row] for row in batch], batch, seed)
        shown = [each.problem.question for each in episodes]
        for each in episodes:
            each.problem = replace(each.problem, question=settings.question(each.problem))
        play(episodes, player, toolbox, sampling)
        toolbox.add_rewards(episodes)
        _require_some(episodes, min(_OUTAGE_PROBLEMS, len({each.id for each in problems})))
        parts = rewards(episodes) if rewards else [{} for _ in episodes]
        advance(len(batch))
        kept = [_kept(*each, toolbox) for each in zip(episodes, shown, parts, strict=True)]
        for own, each in zip(kept, episodes, strict=True):
            ids = [*compress(each.token_ids, each.loss_mask)]
            drawn = generator.spelled(ids, each.logprobs) if each.logprobs else None
            own["token_features"] = token_features(drawn)
        return kept

    code = code_digest([*settings.tools, settings.environment or ""])
    how = settings.model_dump(include={*ToolUse.model_fields, "ask_confidence"})
    rows = json.dumps([vars(problem) for problem in problems], default=str)
    results = generator.journal.open([rows, how, code, asdict(sampling), logprobs], title)
    numbers, size = [*range(len(problems))], settings.batch_size
    batches = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    with meter.phase("sample"):
        played: list[Played] = results.work(batches, compute, title)
    return played


def _require_some(episodes: Sequence[Episode], problems: int) -> None:
    """A batch that an outage took is not kept, so that the audit resumes with it."""
    if all(e.fault for e in episodes) and len({e.problem.id for e in episodes}) >= problems:
        raise TransientError(
            f"The audit could score no episode of a batch, as {episodes[0].fault}\n"
            "Mend that, then run again to resume."
        )


def _kept(
    episode: Episode, question: str, rewards: Mapping[str, float | None], toolbox: Toolbox
) -> Played:
    names = ("turns", "own_turns", "finish_reason", "fault", "tokens", "tool_calls", "tool_errors")
    more: Played = {"question": question, "text": episode.text, "rewards": rewards}
    more |= {"earned": episode.earned} if toolbox.reward_name else {}
    return {name: getattr(episode, name) for name in names} | more


def response_of(problem: Problem, played: Played) -> Response:
    text, reasoning = split_reasoning(played["text"])
    return Response.to(
        replace(problem, question=played["question"]),
        text,
        reasoning=reasoning,
        tokens=played["tokens"] or None,
        truncated=played["finish_reason"] == "length",
        turns=tuple(played["turns"]),
        fault=played["fault"],
    )


def note_tool_use(row: Scored, played: Played) -> None:
    if "earned" in played:
        row.note(environment_reward=played["earned"])
    if played["fault"]:
        row.lack(("turns", "tool_calls", "tool_error_rate", "max_turns_rate"))
        return
    row.note(
        turns=played["own_turns"],
        tool_calls=played["tool_calls"],
        tool_error_rate=played["tool_errors"] > 0,
        max_turns_rate=played["finish_reason"] == "max_turns",
    )
