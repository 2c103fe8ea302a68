"""The methods, by the name that a job file uses."""

from typing import Any

from refine_core.methods.base import Method
from refine_core.methods.plain.grpo import GRPO
from refine_core.methods.plain.sft import SFT
from refine_core.methods.refine.method import REFINE

METHODS: dict[str, Method[Any]] = {"sft": SFT, "grpo": GRPO, "refine": REFINE}
