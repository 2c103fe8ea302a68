"""What an export holds, as its card tells it."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["fp32", "bf16"]
Task = Literal["causal", "seq2seq", "classifier"]
BASE = "base"
"""The folder, within an adapter's, of a base that has no files elsewhere."""


@dataclass(frozen=True)
class Base:
    """The model that an adapter belongs on."""

    name: str
    is_on_hub: bool = False
    stage: str | None = None
    """The one of the run whose model it is, if any."""
    is_included: bool = False


@dataclass(frozen=True)
class Adapted:
    base: Base
    rank: int
    parts: int
    """How many adapters it joins."""
    gap: float
    """The largest between its logits on the base and the merged model's."""
    unties: bool
    tokens: int | None
    """The embeddings that it needs, if the base has others."""


@dataclass(frozen=True)
class Contents:
    task: Task
    dtype: Dtype
    runs_own_code: bool
    adapter: Adapted | None = None
    certificate: Literal["kept", "dropped"] | None = None
