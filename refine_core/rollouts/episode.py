"""An episode while it is played."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from refine_core.data.records import Message, Problem
from refine_core.generation.tool_calls import Schema

FinishReason = Literal["stop", "length", "max_turns"]


@dataclass
class Episode:
    problem: Problem
    """Its question ends in what the environment's `reset` returned."""
    number: int
    """Selects its random numbers."""
    tools: list[Schema]
    environment: Any = None
    turns: list[Message] = field(default_factory=list)
    """What follows the question. The last one is the model's."""
    calls: list[Message | None] = field(default_factory=list)
    """Those of the last turn. None is one that cannot be read."""
    finish_reason: FinishReason = "stop"
    fault: str | None = None
    """What went wrong that is not the model's doing. It leaves the episode unscored."""
    earned: float | None = None
    """The environment's own reward."""
    tokens: int = 0
    """How many the model wrote."""
    asking: str = ""
    """The text that the next turn follows, which may have opened its reasoning."""
    token_ids: list[int] = field(default_factory=list)
    loss_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """For each of the model's turns, that of the weights that drew its first token."""
    tool_calls: int = 0
    tool_errors: int = 0
    tool_seconds: float = 0.0

    @property
    def own_turns(self) -> int:
        return sum(turn["role"] == "assistant" for turn in self.turns)

    @property
    def text(self) -> str:
        return str(self.turns[-1]["content"]) if self.turns else ""

    def answering(self, text: str) -> Self:
        """A copy with a made-up last turn, to try a reward on."""
        return replace(self, turns=[*self.turns[:-1], {"role": "assistant", "content": text}])

    def add_tokens(self, ids: list[int], is_own: bool) -> None:
        self.token_ids += ids
        self.loss_mask += [is_own] * len(ids)
