"""Finding the newest whole checkpoint, and bringing it to every machine."""

import logging
import re
from collections.abc import Sequence
from functools import partial

from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.storage.files import remove, write_text
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import files_in
from refine_core.training.checkpoints.store import (
    MANIFEST,
    CheckpointStore,
    Manifest,
    Receipt,
    parse,
)

logger = logging.getLogger(__name__)

_OPTIMIZER_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt$")


def restore(
    checkpoints: CheckpointStore, rank_group: RankGroup, keep: int, deepspeed: str | None
) -> int:
    """Return the step to resume after, or 0. Newer checkpoints, which are unusable, are deleted."""
    _finish_upload(checkpoints, rank_group, keep)
    resume_step = 0
    for step in rank_group.from_lead(checkpoints.stored_steps):
        manifest = rank_group.from_lead(partial(_manifest, checkpoints, step))
        if isinstance(manifest, str):
            faults = [manifest]
        else:
            _check_layout(manifest, checkpoints, deepspeed)
            faults = [
                f
                for found in rank_group.gather(_fetch(checkpoints, rank_group, manifest))
                for f in found
            ]
        if not faults:
            resume_step = step
            break
        logger.warning(f"Passing over the checkpoint {checkpoints.uri(step)}: {faults[0]}.")
        rank_group.from_lead(partial(_discard, checkpoints, step))
    if rank_group.ranks.local == 0:
        checkpoints.drop_copies(lambda step: step != resume_step)
    rank_group.gather(None)
    return resume_step


def _discard(checkpoints: CheckpointStore, step: int) -> None:
    checkpoints.workspace.check_owner()
    checkpoints.discard(step)


def _finish_upload(checkpoints: CheckpointStore, rank_group: RankGroup, keep: int) -> None:
    """Store a newer checkpoint that the machines still hold between them."""
    stored = rank_group.from_lead(checkpoints.stored_steps)
    newest = max((step for step, whole in stored.items() if whole), default=0)
    looks = (
        rank_group.ranks.local == 0 if checkpoints.workspace.is_remote else rank_group.ranks.leads
    )
    steps = [step for step in checkpoints.local_steps() if step > newest] if looks else []
    held, refusal = [], None
    try:
        found = (receipt for step in steps for receipt in checkpoints.local_receipts(step))
        held = [receipt for receipt in found if _is_intact(checkpoints, receipt)]
    except InputError as error:  # Only some machines may hold a newer format, but all must end.
        refusal = error
    for refused in filter(None, rank_group.gather(refusal)):
        raise refused
    everyones = [receipt for receipts in rank_group.gather(held) for receipt in receipts]
    for step, attempt in sorted({(r.step, r.attempt) for r in everyones}, reverse=True):
        parts = {r.rank: r for r in everyones if (r.step, r.attempt) == (step, attempt)}
        receipts = [parts[rank] for rank in sorted(parts)]
        if len(receipts) == receipts[0].ranks:
            if checkpoints.workspace.is_remote:
                logger.info(f"Storing the local checkpoint {checkpoints.path(step)}")
            for receipt in filter(held.__contains__, receipts):
                checkpoints.upload(receipt)
            rank_group.gather(None)
            rank_group.from_lead(partial(checkpoints.commit, receipts, keep))
            return


def _is_intact(checkpoints: CheckpointStore, receipt: Receipt) -> bool:
    return all(
        file.is_at(checkpoints.path(receipt.step, name)) for name, file in receipt.files.items()
    )


def _manifest(checkpoints: CheckpointStore, step: int) -> Manifest | str:
    """Return the manifest, or what is wrong with it."""
    key = checkpoints.key(step, MANIFEST)
    if (content := checkpoints.store.read(key)) is None:
        return "it was never finished"
    if (manifest := parse(Manifest, content, checkpoints.store.uri(key))) is None:
        return f"{MANIFEST} is damaged"
    return manifest if manifest.step == step else f"it is of step {manifest.step}"


def _check_layout(manifest: Manifest, checkpoints: CheckpointStore, deepspeed: str | None) -> None:
    if manifest.deepspeed != deepspeed:
        then, now = (
            f"with deepspeed: {layout}" if layout else "without deepspeed"
            for layout in (manifest.deepspeed, deepspeed)
        )
        stage = checkpoints.key(manifest.step).partition("/")[0]
        raise InputError(
            f"The checkpoint {checkpoints.uri(manifest.step)} was written {then}, and "
            f"cannot be resumed {now}. Finish this stage as it began (`--stage {stage}`), after "
            f"which `deepspeed` may change, or give --redo {stage} to start it again."
        )


def _fetch(
    checkpoints: CheckpointStore, rank_group: RankGroup, manifest: Manifest
) -> Sequence[str]:
    """Check, and if need be download, this rank's part of what its machine needs."""
    step, ranks, is_remote = manifest.step, rank_group.ranks, checkpoints.workspace.is_remote
    if is_remote and ranks.local == 0:
        known = {checkpoints.path(step, name) for name in manifest.files}
        for stray in set(files_in(checkpoints.path(step))) - known:
            remove(stray)
    rank_group.gather(None)

    # One of format 1 may have to be shared out anew, whatever the ranks.
    reads_own_shards = manifest.ranks == ranks.count and manifest.format_version > 1

    def fault(name: str) -> str | None:
        path, file = checkpoints.path(step, name), manifest.files[name]
        shard = _OPTIMIZER_SHARD.search(name)
        if shard and reads_own_shards and int(shard[1]) not in ranks.on_this_node:
            # DeepSpeed looks for every rank's shard, but as many ranks each read only their own.
            if is_remote and not path.exists():
                write_text(path, "")
            return None
        if file.is_at(path):
            return None
        if (
            is_remote
            and checkpoints.store.download(checkpoints.key(step, name), path)
            and file.is_at(path)
        ):
            return None
        return f"{name} is missing or damaged"

    return [*filter(None, in_threads(fault, sorted(manifest.files)[ranks.local :: ranks.per_node]))]
