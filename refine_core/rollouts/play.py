"""Playing episodes: the model takes a turn, its calls are answered, and so on until it is done."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from refine_core.data.records import Message
from refine_core.generation.generator import Sampling
from refine_core.generation.tool_calls import UnreadableCallError, call_of
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.telemetry import meter

if TYPE_CHECKING:
    from refine_core.generation.endpoint import EndpointGenerator
    from refine_core.generation.local import TokenGenerator

_SEEDS_APART = 2**64 + 1
_OUTGROWN = (
    "it outgrew the {} tokens that vLLM was started for. Raise max_tool_output, or a rollout "
    "server's --max-model-len"
)
_TOO_LONG = re.compile(r"context (?:length|window)|max_model_len|too long|too large", re.IGNORECASE)


class Player(Protocol):
    def take_turn(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        """Add the model's next turn to each. `max_tokens` is for all of an episode's turns."""

    def show(self, episode: Episode, results: Sequence[Message]) -> bool:
        """Prepare the next turn, unless the results leave no room for one."""


def play(
    episodes: Sequence[Episode],
    player: Player,
    toolbox: Toolbox,
    sampling: Sampling,
    in_step: Callable[[Callable[[], bool]], list[bool]] = lambda work: [work()],
) -> None:
    """`in_step` runs a round on every rank, since a rollout server samples for all at once."""
    running = [each for each in episodes if not each.fault]
    turn, last = 0, toolbox.settings.max_turns - 1

    def play_round() -> bool:
        own = replace(sampling, seed=sampling.seed + turn * _SEEDS_APART)
        own = replace(own, min_tokens=0) if turn else own
        player.take_turn(running, own)
        calling = [
            each for each in running if each.calls and not each.fault and toolbox.settings.has_tools
        ]
        running.clear()
        # The last turn's calls run too, as they may be what an environment rewards.
        with meter.phase("tools"):
            answers = toolbox.answer_calls(calling, own.seed)
        for episode, results in zip(calling, answers, strict=True):
            if episode.fault:
                continue
            if turn == last:
                episode.finish_reason = "max_turns"
            elif episode.tokens < sampling.max_tokens and player.show(episode, results):
                episode.turns += results
                running.append(episode)
            else:
                episode.finish_reason = "length"
        return bool(running)

    while any(in_step(play_round)):
        turn += 1


@dataclass(frozen=True)
class TokenPlayer:
    """Each turn is sampled after the very tokens of the turns before it."""

    generator: "TokenGenerator"
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    logprobs: bool = True
    raw: bool = False
    """Whether they are the model's own, whatever the temperature."""

    def take_turn(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        chat, context, most = self.generator.chat, self.generator.context, self.generator.max_length
        for episode in (each for each in episodes if not each.token_ids):
            episode.asking = chat.render(episode.problem.prompt, tools=episode.tools)
            episode.add_tokens(prompt := chat.encode(episode.asking), is_own=False)
            if episode.environment is not None and len(prompt) >= context:
                episode.fault = f"with what `reset` returned, the prompt is over {context} tokens"
        for episode in (each for each in episodes if each.turns or each.environment is not None):
            if min(len(episode.token_ids) + sampling.max_tokens - episode.tokens, context) > most:
                episode.fault = _OUTGROWN.format(most)
        episodes = [each for each in episodes if not each.fault]
        with self.autocast():
            samples = self.generator.sample(
                [each.token_ids for each in episodes],
                sampling,
                numbers=[each.number for each in episodes],
                logprobs=self.logprobs,
                limits=[sampling.max_tokens - each.tokens for each in episodes],
                raw=self.raw,
            )
        for episode, sample in zip(episodes, samples, strict=True):
            turn, episode.calls = None, []
            try:
                if episode.tools and sample.ended:
                    turn = chat.tool_format.read(episode.token_ids, sample.ids, episode.tools)
                    episode.calls = [*turn["tool_calls"]] if turn else []
            except UnreadableCallError:
                episode.calls = [None]
            if not turn:
                turn = {"role": "assistant", "content": chat.reply(episode.asking, sample.content)}
            episode.turns.append(turn)
            episode.add_tokens(sample.ids, is_own=True)
            episode.tokens += len(sample.ids)
            episode.logprobs += sample.logprobs
            episode.values += sample.values
            episode.finish_reason = "stop" if sample.ended else "length"

    def show(self, episode: Episode, results: Sequence[Message]) -> bool:
        ids = self.generator.chat.tool_format.after_call(results)
        if fits := len(episode.token_ids) + len(ids) < self.generator.context:
            episode.add_tokens(ids, is_own=False)
            episode.asking = self.generator.chat.decode(ids)
        return fits


@dataclass(frozen=True)
class EndpointPlayer:
    """The server renders the conversation anew for each turn, and reads the calls."""

    generator: "EndpointGenerator"

    def take_turn(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        def asked(episode: Episode) -> Sampling:
            # A later turn may be refused for its length, which must not end the other episodes.
            left = sampling.max_tokens - episode.tokens
            return replace(sampling, max_tokens=left, skip_refused=bool(episode.turns))

        turns = [([*e.problem.prompt, *e.turns], asked(e), e.number, e.tools) for e in episodes]
        for episode, reply in zip(episodes, self.generator.take_turns(turns), strict=True):
            if reply.refusal:
                _end_at_refusal(episode, reply.refusal)
                continue
            given = [] if reply.truncated else reply.tool_calls or []
            episode.calls = [_parsed(**call["function"]) for call in given]
            turn: Message = {"role": "assistant", "content": reply.whole}
            if given:
                pairs = zip(episode.calls, given, strict=True)
                turn["tool_calls"] = [x or call_of(raw["function"]["name"], {}) for x, raw in pairs]
            episode.turns.append(turn)
            episode.tokens += reply.tokens or 0
            episode.finish_reason = "length" if reply.truncated else "stop"

    def show(self, episode: Episode, results: Sequence[Message]) -> bool:
        return True


def _end_at_refusal(episode: Episode, refusal: str) -> None:
    """Where the results leave no room, it is cut off as a local model's would be."""
    episode.calls = []
    if not _TOO_LONG.search(refusal):
        episode.fault = f"the server refused a turn: {refusal}"
        return
    episode.finish_reason = "length"
    while episode.turns[-1]["role"] == "tool":
        episode.turns.pop()


def _parsed(name: str, arguments: str) -> Message | None:
    try:
        values = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return None
    return call_of(name, values) if isinstance(values, dict) else None
