"""The stored state of a backend: trained weights and Adam's state by name, and the update count.

The files are torch.distributed.checkpoint's sharded safetensors, so any number of ranks can read
them. Its default layout is not used, since that has a pickle, which could run code when loaded.
"""

import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from refine_core.config.ranks import Ranks

FOLDER = "state"
WEIGHT, UPDATES = "weight", "updates"

State = dict[str, Tensor]
"""A key is `UPDATES`, or KIND/PARAMETER, where the kind is `WEIGHT` or a key of Adam's state."""


class Stored(Protocol):
    shapes: Mapping[str, tuple[int, ...]]

    def read_into(self, state: State) -> None:
        """Fill tensors, sharded or not, that have exactly these keys and shapes."""


def write_state(folder: Path, state: State, ranks: Ranks) -> None:
    """Write this rank's shards, and on the first rank what is not sharded. No rank waits.

    `dcp.save` would take over three times as long, as it first copies each file into memory.
    """
    own = {k: x.detach() for k, x in state.items() if ranks.leads or isinstance(x, DTensor)}
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(dict(own))
    items = planner.create_local_plan().items
    # A file's tensors are all copied to the CPU at once, so each kind has its own.
    for kind in {key.partition("/")[0] for key in own}:
        shards, places = {}, {}
        for item in items:
            shard = planner.resolve_data(item)
            if item.index.fqn.partition("/")[0] == kind and isinstance(shard, Tensor):
                shards[item.index.fqn] = shard.contiguous()
                places[item.index.fqn] = {"saved_offsets": item.index.offset}
        (folder / FOLDER).mkdir(exist_ok=True)
        path = folder / FOLDER / f"{kind}-{ranks.rank}.safetensors"
        save_file(shards, path, {"DCP_SHARDING_INFO": json.dumps(places)})


class StoredState:
    """What `write_state` wrote on all ranks, now in one folder."""

    def __init__(self, folder: Path) -> None:
        self._reader = dcp.HuggingFaceStorageReader(str(folder / FOLDER))
        self.shapes: Mapping[str, tuple[int, ...]] = {
            key: tuple(found.size)
            for key, found in self._reader.read_metadata().state_dict_metadata.items()
            # The reader would take a tensor that lacks a shard for whole.
            if isinstance(found, dcp.TensorStorageMetadata)
            and sum(math.prod(chunk.sizes) for chunk in found.chunks) == math.prod(found.size)
        }

    def read_into(self, state: State) -> None:
        try:
            with warnings.catch_warnings():  # Each rank reads on its own, as is meant.
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.load(state, storage_reader=self._reader, no_dist=True)
        except dcp.CheckpointException as error:  # It is no `Exception`.
            raise error.failures[0][0] from None
