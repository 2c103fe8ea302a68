"""Finding the newest whole checkpoint, and bringing it to every machine."""

import json
import re
from collections.abc import Sequence
from functools import partial

from refine_core.errors import InputError
from refine_core.storage.files import remove, write_text
from refine_core.storage.mirror import in_threads
from refine_core.storage.store import files_in
from refine_core.telemetry.progress import say, warn
from refine_core.training.checkpoints.shelf import (
    FORMAT_VERSION,
    MANIFEST,
    Manifest,
    Receipt,
    Shelf,
)
from refine_core.training.team import Team

_OPTIMIZER_SHARD = re.compile(r"zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt$")


def restore(shelf: Shelf, team: Team, keep: int, deepspeed: str | None) -> int:
    """Return the step to resume after, or 0. Newer checkpoints, which are unusable, are deleted."""
    _finish_upload(shelf, team, keep)
    resume_step = 0
    for step in team.from_lead(shelf.stored_steps):
        manifest = team.from_lead(partial(_manifest, shelf, step))
        if isinstance(manifest, str):
            faults = [manifest]
        else:
            _check_fit(manifest, shelf, team, deepspeed)
            faults = [f for found in team.gather(_fetch(shelf, team, manifest)) for f in found]
        if not faults:
            resume_step = step
            break
        warn(f"Passing over the checkpoint {shelf.store.uri(shelf.key(step))}: {faults[0]}.")
        team.from_lead(partial(_discard, shelf, step))
    if team.ranks.local == 0:
        shelf.drop_copies(lambda step: step != resume_step)
    team.gather(None)
    return resume_step


def _discard(shelf: Shelf, step: int) -> None:
    shelf.workspace.check_owner()
    shelf.discard(step)


def _finish_upload(shelf: Shelf, team: Team, keep: int) -> None:
    """Store a newer checkpoint that the machines still hold between them."""
    stored = team.from_lead(shelf.stored_steps)
    newest = max((step for step, whole in stored.items() if whole), default=0)
    looks = team.ranks.local == 0 if shelf.workspace.is_remote else team.ranks.leads
    steps = [step for step in shelf.local_steps() if step > newest] if looks else []
    held = [r for step in steps for r in shelf.local_receipts(step) if _is_intact(shelf, r)]
    everyones = [receipt for receipts in team.gather(held) for receipt in receipts]
    for step, attempt in sorted({(r.step, r.attempt) for r in everyones}, reverse=True):
        parts = {r.rank: r for r in everyones if (r.step, r.attempt) == (step, attempt)}
        receipts = [parts[rank] for rank in sorted(parts)]
        if len(receipts) == receipts[0].ranks:
            if shelf.workspace.is_remote:
                say(f"Storing the local checkpoint {shelf.path(step)}")
            for receipt in filter(held.__contains__, receipts):
                shelf.upload(receipt)
            team.gather(None)
            team.from_lead(partial(shelf.commit, receipts, keep))
            return


def _is_intact(shelf: Shelf, receipt: Receipt) -> bool:
    return all(file.is_at(shelf.path(receipt.step, name)) for name, file in receipt.files.items())


def _manifest(shelf: Shelf, step: int) -> Manifest | str:
    """Return the manifest, or what is wrong with it."""
    key = shelf.key(step, MANIFEST)
    if (content := shelf.store.read(key)) is None:
        return "it was never finished"
    try:
        stored = json.loads(content)
        if stored["format_version"] <= FORMAT_VERSION:
            manifest = Manifest.model_validate(stored)
            return manifest if manifest.step == step else f"it is of step {manifest.step}"
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} is damaged"
    raise InputError(f"{shelf.store.uri(key)} was written by a newer Refine. Upgrade to resume.")


def _check_fit(manifest: Manifest, shelf: Shelf, team: Team, deepspeed: str | None) -> None:
    if not manifest.fits(deepspeed, team.ranks.count):
        then = _describe(manifest.deepspeed, manifest.ranks)
        now = _describe(deepspeed, team.ranks.count)
        stage = shelf.key(manifest.step).partition("/")[0]
        raise InputError(
            f"The checkpoint {shelf.store.uri(shelf.key(manifest.step))} was written {then}, and "
            f"cannot be resumed {now}. Finish this stage as it began (`--stage {stage}`), after "
            f"which both may change, or give --redo {stage} to start it again."
        )


def _describe(deepspeed: str | None, ranks: int) -> str:
    if deepspeed is None:
        return "without deepspeed"
    return f"by {ranks} rank{'s' * (ranks > 1)} with deepspeed: {deepspeed}"


def _fetch(shelf: Shelf, team: Team, manifest: Manifest) -> Sequence[str]:
    """Check, and if need be download, this rank's part of what its machine needs."""
    step, ranks, is_remote = manifest.step, team.ranks, shelf.workspace.is_remote
    if is_remote and ranks.local == 0:
        known = {shelf.path(step, name) for name in manifest.files}
        for stray in set(files_in(shelf.path(step))) - known:
            remove(stray)
    team.gather(None)

    def fault(name: str) -> str | None:
        path, file = shelf.path(step, name), manifest.files[name]
        shard = _OPTIMIZER_SHARD.search(name)
        if shard and int(shard[1]) not in ranks.on_this_node:
            # DeepSpeed looks for every rank's shard, but each rank reads only its own.
            if is_remote and not path.exists():
                write_text(path, "")
            return None
        if file.is_at(path):
            return None
        if is_remote and shelf.store.download(shelf.key(step, name), path) and file.is_at(path):
            return None
        return f"{name} is missing or damaged"

    return [*filter(None, in_threads(fault, sorted(manifest.files)[ranks.local :: ranks.per_node]))]
