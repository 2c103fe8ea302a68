"""Playing episodes: the model takes a turn, its calls are answered, and so on until it is done."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from refine_core.data.records import Message
from refine_core.generation.generator import Sampling
from refine_core.rollouts.episode import Episode
from refine_core.rollouts.players import Player, TokenPlayer
from refine_core.rollouts.tools.calling import seed_random
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.telemetry import meter

if TYPE_CHECKING:
    from refine_core.generation.decoding import Row, Sampler

_SEEDS_APART = 2**64 + 1
_POLL_SECONDS = 0.01

InStep = Callable[[Callable[[], bool]], list[bool]]
"""Runs a piece of work on every rank, and returns what each got."""


def play(
    episodes: Sequence[Episode],
    player: Player,
    toolbox: Toolbox,
    sampling: Sampling,
    in_step: InStep = lambda work: [work()],
) -> None:
    """The result does not depend on how long the tools take.

    So an episode goes on by itself only if it has a slot of its own in a sampler whose rounding
    does not depend on the batch.
    """
    has_tools = toolbox.settings.has_tools
    loop = _slotted_loop(len(episodes), player, toolbox, sampling) if has_tools else None
    with closing(toolbox.caller):
        if has_tools and all(in_step(lambda: loop is not None)) and loop:
            in_step(partial(loop.play, episodes, sampling))
        else:
            _play_in_rounds(episodes, player, toolbox, sampling, in_step)
    if has_tools and episodes:  # Else the call that ended last would decide what a reward draws.
        seed_random(f"{sampling.seed}/{episodes[0].number}/rewards")


def _play_in_rounds(
    episodes: Sequence[Episode],
    player: Player,
    toolbox: Toolbox,
    sampling: Sampling,
    in_step: InStep,
) -> None:
    """The ranks keep in step, since a rollout server samples for all at once."""
    running, turn = [each for each in episodes if not each.fault], 0

    def play_round() -> bool:
        player.take_turn(running, own := _of_turn(sampling, turn))
        calling = [each for each in running if _calls(each, toolbox)]
        with meter.waiting_for_tools():
            answers = toolbox.answer_calls(calling, own.seed)
        pairs = zip(calling, answers, strict=True)
        running[:] = [e for e, said in pairs if _goes_on(e, said, player, toolbox, sampling)]
        return bool(running)

    while any(in_step(play_round)):
        turn += 1


def _slotted_loop(
    rows: int, player: Player, toolbox: Toolbox, sampling: Sampling
) -> "EpisodeLoop | None":
    if not isinstance(player, TokenPlayer):
        return None
    how = replace(player.generator.decoding(sampling), raw_logprobs=player.raw)
    sampler = player.generator.slotted_sampler(how, player.autocast, rows)
    return EpisodeLoop(sampler, player, toolbox) if sampler else None


class _Game(NamedTuple):
    episode: Episode
    sampling: Sampling
    slot: int
    priority: int


class EpisodeLoop:
    """Episodes that each go at their own pace: one that waits for a tool holds nobody up."""

    def __init__(self, sampler: "Sampler", player: TokenPlayer, toolbox: Toolbox) -> None:
        self._sampler, self._player, self._toolbox = sampler, player, toolbox
        self._asked: dict[Row, _Game] = {}
        self._open: set[int] = set()
        self._polled = 0.0

    def play(self, episodes: Sequence[Episode], sampling: Sampling) -> bool:
        """To their end, with the present weights. None is left, which `InStep` hears as False."""
        with self._sampler.running(0):
            self.begin(episodes, sampling)
            while not self.has_ended(episodes):
                self.advance()
        return False

    def begin(self, episodes: Sequence[Episode], sampling: Sampling, priority: int = 0) -> None:
        """A turn of theirs is sampled only when none of a lower `priority` is waiting."""
        for slot, episode in enumerate(episodes):
            if not episode.fault:
                self._open.add(id(episode))
                self._ask(_Game(episode, sampling, slot, priority))

    def has_ended(self, episodes: Sequence[Episode]) -> bool:
        return self._open.isdisjoint(map(id, episodes))

    def advance(self, may_sample: bool = True) -> bool:
        """Work or wait for a moment. Return False if there is nothing to work on or wait for."""
        if samples := may_sample and bool(self._asked):
            for row in self._sampler.step():
                self._answer(self._asked.pop(row), row)
        calls = self._toolbox.caller.is_busy
        if calls and not (samples and time.monotonic() < self._polled + _POLL_SECONDS):
            with meter.waiting_for_tools():
                self._toolbox.caller.poll(0 if samples else _POLL_SECONDS)
            self._polled = time.monotonic()
        return samples or calls

    def _ask(self, game: _Game) -> None:
        episode = game.episode
        own = _of_turn(game.sampling, episode.own_turns)
        if not self._player.prepare(episode, own):
            self._open.remove(id(episode))
            return
        left = replace(own, max_tokens=own.max_tokens - episode.tokens)
        row = self._player.generator.row(episode.token_ids, left, episode.number, game.slot)
        self._asked[row], row.priority = game, game.priority
        self._sampler.submit(row)

    def _answer(self, game: _Game, row: "Row") -> None:
        episode = game.episode
        seed = _of_turn(game.sampling, episode.own_turns).seed
        self._player.add_turn(episode, row.result)
        episode.versions.append(row.version)
        if _calls(episode, self._toolbox):
            with meter.waiting_for_tools():
                self._toolbox.answer(episode, seed, partial(self._show, game))
        else:
            self._open.remove(id(episode))

    def _show(self, game: _Game, results: list[Message]) -> None:
        if _goes_on(game.episode, results, self._player, self._toolbox, game.sampling):
            self._ask(game)
        else:
            self._open.remove(id(game.episode))


def _of_turn(sampling: Sampling, turn: int) -> Sampling:
    own = replace(sampling, seed=sampling.seed + turn * _SEEDS_APART)
    return replace(own, min_tokens=0) if turn else own


def _calls(episode: Episode, toolbox: Toolbox) -> bool:
    """The last turn's calls run too, as they may be what an environment rewards."""
    return bool(episode.calls and not episode.fault and toolbox.settings.has_tools)


def _goes_on(
    episode: Episode, results: list[Message], player: Player, toolbox: Toolbox, sampling: Sampling
) -> bool:
    """Show it the results, if it has a turn and room left."""
    if episode.fault:
        return False
    if episode.own_turns == toolbox.settings.max_turns:
        episode.finish_reason = "max_turns"
    elif episode.tokens < sampling.max_tokens and player.show(episode, results):
        episode.turns += results
        return True
    else:
        episode.finish_reason = "length"
    return False
