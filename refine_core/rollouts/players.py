"""The model's side of an episode: asking it for a turn, and reading what it wrote."""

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

if TYPE_CHECKING:
    from refine_core.generation.decoding import Sampled
    from refine_core.generation.endpoint import EndpointGenerator
    from refine_core.generation.local import TokenGenerator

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


@dataclass(frozen=True)
class TokenPlayer:
    """Each turn is sampled after the very tokens of the turns before it."""

    generator: "TokenGenerator"
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    logprobs: bool = True
    raw: bool = False
    """Whether they are the model's own, whatever the temperature."""

    def take_turn(self, episodes: Sequence[Episode], sampling: Sampling) -> None:
        episodes = [each for each in episodes if self.prepare(each, sampling)]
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
            self.add_turn(episode, sample)

    def prepare(self, episode: Episode, sampling: Sampling) -> bool:
        """Whether its `token_ids` are now a prompt that the generator can go on from."""
        chat, context, most = self.generator.chat, self.generator.context, self.generator.max_length
        if not episode.token_ids:
            episode.asking = chat.render(episode.problem.prompt, tools=episode.tools)
            episode.add_tokens(prompt := chat.encode(episode.asking), is_own=False)
            if episode.environment is not None and len(prompt) >= context:
                episode.fault = f"with what `reset` returned, the prompt is over {context} tokens"
        longest = min(len(episode.token_ids) + sampling.max_tokens - episode.tokens, context)
        if (episode.turns or episode.environment is not None) and longest > most:
            episode.fault = _OUTGROWN.format(most)
        return not episode.fault

    def add_turn(self, episode: Episode, sample: "Sampled") -> None:
        chat, turn, episode.calls = self.generator.chat, None, []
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
        episode.logprobs += sample.logprobs if self.logprobs else []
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
