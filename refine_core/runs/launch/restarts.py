"""Giving up on a stage that is restarted again and again, and never gets any further.

Kubeflow's operator restarts without limit, so a pod that always runs out of memory would hold its
GPUs for ever. Restarts that follow progress are never counted against a run.
"""

import hashlib

from refine_core.config.environment import RESTARTS, whole_number
from refine_core.errors import RefineError
from refine_core.runs.record import StageRecord
from refine_core.storage.store import Store


def count_start(stage: StageRecord, name: str, store: Store) -> None:
    """Note a start in `stage`, which still says how the last one ended. Raise at the limit."""
    stored = hashlib.sha256(" ".join(sorted(store.list(name))).encode()).hexdigest()[:16]
    if stored != stage.stored:
        stage.starts_in_vain = 0
    elif stage.state != "stopped":
        stage.starts_in_vain += 1
    stage.stored = stored
    if stage.starts_in_vain > whole_number(RESTARTS, 0, 10**6, default=10**6):
        cause = stage.error or "it was killed, which is most often for want of memory."
        raise RefineError(
            f"The stage {name} was started {stage.starts_in_vain} times and stored nothing new, "
            f"so the run gives up. The last time: {cause}\nMend that, then run it again."
        )
    stage.starts += 1


def forget_starts(stage: StageRecord) -> None:
    """After a failure that ends the job, the next start is the user's own."""
    stage.stored = None
