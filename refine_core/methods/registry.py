"""The methods, by the name that a job file uses."""

from typing import Any

from refine_core.methods.base import Method
from refine_core.methods.crystal.method import CRYSTAL
from refine_core.methods.hindsight.method import HINDSIGHT
from refine_core.methods.plain.rewarded import GRPO, PPO
from refine_core.methods.plain.sft import SFT
from refine_core.methods.refine.method import REFINE
from refine_core.methods.refiner.method import REFINER

METHODS: dict[str, Method[Any]] = {
    "sft": SFT,
    "grpo": GRPO,
    "ppo": PPO,
    "refine": REFINE,
    "refiner": REFINER,
    "crystal": CRYSTAL,
    "hindsight": HINDSIGHT,
}
