"""Which machine this is, and how many ranks it runs: from `--nproc` and torchrun's `PET_*`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Self

from refine_core.config.environment import whole_number
from refine_core.errors import InputError

_PER_NODE = "PET_NPROC_PER_NODE"


@dataclass(frozen=True)
class Placement:
    per_node: int = 1
    node: int = 0
    nodes: int = 1
    address: str = "127.0.0.1"
    """Node 0's."""
    port: int = 0

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @classmethod
    def find(cls, nproc: int | None = None) -> Self:
        if nproc is not None and nproc < 1:
            raise InputError(f"nproc is {nproc}. Give 1 or more.")
        per_node = nproc or _per_node()
        if (nodes := whole_number("PET_NNODES", 1, 2**16, default=1)) == 1:
            return cls(per_node)
        if not (address := os.environ.get("PET_MASTER_ADDR")):
            raise InputError(f"PET_NNODES is {nodes}. Set PET_MASTER_ADDR to node 0's address.")
        node = whole_number("PET_NODE_RANK", 0, nodes - 1)
        return cls(
            per_node, node, nodes, address, whole_number("PET_MASTER_PORT", 1, 65_535, 29_500)
        )


def _per_node() -> int:
    match os.environ.get(_PER_NODE):
        case "cpu":
            return 1  # One process already uses every core.
        case "auto" | "gpu":
            command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
            gpus = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()[-1]
            return max(1, int(gpus))
    return whole_number(_PER_NODE, 1, 2**10, default=1)
