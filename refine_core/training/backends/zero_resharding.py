"""Loading a ZeRO checkpoint on another number of ranks.

A rank's shard has flat buffers of fp32 masters, and for each the optimiser's moments in the same
layout. A weight's pieces, in the order of the ranks, make the whole weight.

DeepSpeed's universal format would need a second copy on disk, knows only Adam, and under ZeRO-3
gives biases and norms the weight decay of the other weights.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.training.backends.zero_config import ROUND_ROBIN


class Piece(NamedTuple):
    """Where a rank keeps its part of a weight."""

    buffer: int
    start: int
    size: int


def optimizer_shards(folder: Path) -> list[Path]:
    """One for each rank that saved, in the order of the ranks."""
    paths = folder.glob("global_step*/*zero_pp_rank_*_optim_states.pt")
    return sorted(paths, key=lambda path: (len(path.name), path.name))


def is_laid_out_for(folder: Path, ranks: int) -> bool:
    """Whether DeepSpeed can load it as it is."""
    return len(optimizer_shards(folder)) == ranks and not _is_reordered(_engine_state(folder))


def load_resharded(engine: Any, folder: Path, rank_group: RankGroup) -> dict[str, Any]:
    """Load the masters and the optimiser, and return the rest of what DeepSpeed saved."""
    optimizer, ranks = engine.optimizer, rank_group.ranks
    shards = [_read(path)["optimizer_state_dict"] for path in optimizer_shards(folder)]
    if engine.zero_nvme_offload_optimizer():
        raise InputError(
            f"{folder} has an optimiser that was offloaded to NVMe, which cannot be shared out "
            f"anew. Finish this stage on {len(shards)} ranks."
        )
    saved = _engine_state(folder)
    own = optimizer.state_dict()
    if is_stage_3 := engine.zero_optimization_partition_weights():
        masters_key, base_key = "fp32_flat_groups", "optimizer_state_dict"
        buffers = own[masters_key]
        shapes = [{engine.param_names[w]: w.ds_shape for w in ws} for ws in optimizer.fp16_groups]
        pieces = _even_pieces(shapes, ranks.count)
        saved_pieces = [_even_pieces(saved["param_shapes"], len(shards))] * len(shards)
    else:
        masters_key, base_key = "single_partition_of_fp32_groups", "base_optimizer_state"
        buffers = [group["params"][0] for group in engine.basic_optimizer.param_groups]
        pieces, saved_pieces = _listed_pieces(own), [*map(_listed_pieces, shards)]
        if _is_reordered(saved):
            saved_pieces = _reordered_pieces(saved["param_shapes"], shards)
    earlier = rank_group.gather(pieces)[: ranks.rank]

    def reshard(saved_buffers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """From each old rank's buffers to this rank's."""
        filled = [torch.zeros_like(buffer, device="cpu") for buffer in buffers]
        for name, piece in pieces.items():
            parts = zip(saved_buffers, saved_pieces, strict=True)
            whole = torch.cat([_part(held, its[name]) for held, its in parts if name in its])
            offset = sum(its[name].size for its in earlier if name in its)
            part = whole[offset : offset + piece.size]  # Padding may be missing from its end.
            _part(filled, piece)[: len(part)] = part
        return filled

    states = [shard[base_key]["state"] for shard in shards]
    state: dict[int, dict[str, Any]] = {number: {} for number in range(len(buffers))}
    for key, value in states[0].get(0, {}).items():
        if torch.is_tensor(value) and value.dim():
            values = reshard([[held[number][key] for number in sorted(held)] for held in states])
        else:  # The step count, which each buffer advances in place.
            values = [deepcopy(value) for _ in buffers]
        for number, each in enumerate(values):
            state[number][key] = each
    groups = zip(shards[0][base_key]["param_groups"], own[base_key]["param_groups"], strict=True)
    own[base_key] = {
        "state": state,
        "param_groups": [old | {"params": new["params"]} for old, new in groups],
    }
    own[masters_key] = reshard([shard[masters_key] for shard in shards])

    if is_stage_3:
        optimizer.parameter_offload.partition_all_parameters()  # Drops whole copies of old values.
    optimizer.load_state_dict([own] * ranks.count, load_from_fp32_weights=True)
    if not is_stage_3:
        optimizer.update_lp_params()
    engine.global_steps = saved["global_steps"]
    return saved


def _engine_state(folder: Path) -> dict[str, Any]:
    return _read(min(folder.glob("global_step*/*_model_states.pt")))


def _is_reordered(saved: Mapping[str, Any]) -> bool:
    """Only format 1 can be."""
    zero = saved["ds_config"]["zero_optimization"]
    return bool(zero.get(ROUND_ROBIN)) and zero["stage"] < 3


def _read(path: Path) -> dict[str, Any]:
    """Mapped, so that a rank reads only the weights that it has a piece of."""
    # DeepSpeed pickles objects of its own, and reads them so too.
    return dict(torch.load(path, "cpu", weights_only=False, mmap=True))


def _part(buffers: Sequence[Tensor], piece: Piece) -> Tensor:
    return buffers[piece.buffer].detach().narrow(0, piece.start, piece.size)


def _listed_pieces(shard: Mapping[str, Any]) -> dict[str, Piece]:
    """ZeRO-1 and ZeRO-2 lay the weights end to end, and cut that into one run for each rank."""
    return {
        name: Piece(buffer, place.start, place.numel)
        for buffer, places in enumerate(shard["param_slice_mappings"])
        for name, place in places.items()
    }


def _reordered_pieces(
    buffers: Sequence[Mapping[str, torch.Size]], shards: Sequence[Mapping[str, Any]]
) -> list[dict[str, Piece]]:
    """Under `round_robin_gradients` the listed places are wrong, but the shapes are in order."""
    pieces: list[dict[str, Piece]] = [{} for _ in shards]
    for buffer, shapes in enumerate(buffers):
        start, run = 0, len(shards[0]["single_partition_of_fp32_groups"][buffer])
        paddings = shards[0]["param_alignment_paddings"][buffer]
        for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
            end = start + shape.numel()
            for rank in range(start // run, (end - 1) // run + 1):
                first, last = max(start, rank * run), min(end, (rank + 1) * run)
                pieces[rank][name] = Piece(buffer, first - rank * run, last - first)
            start = end + padding
    return pieces


def _even_pieces(buffers: Iterable[Mapping[str, torch.Size]], ranks: int) -> dict[str, Piece]:
    """ZeRO-3 pads each weight, and gives every rank an equal piece of it."""
    pieces = {}
    for buffer, shapes in enumerate(buffers):
        start = 0
        for name, shape in shapes.items():
            pieces[name] = Piece(buffer, start, math.ceil(shape.numel() / ranks))
            start += pieces[name].size
    return pieces
