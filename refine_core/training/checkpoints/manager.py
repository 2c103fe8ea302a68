"""When a training stage saves, what it resumes from, and how it stops."""

import logging
import math
import time
from pathlib import Path
from typing import NoReturn, Protocol

from refine_core.errors import StoppedError
from refine_core.telemetry import meter
from refine_core.training.checkpoints.restoring import restore
from refine_core.training.checkpoints.saving import Saver
from refine_core.training.checkpoints.store import CheckpointStore
from refine_core.training.setup import Setup

logger = logging.getLogger(__name__)


class Stateful(Protocol):
    """A part of a checkpoint. All ranks call `save` together."""

    def save(self, folder: Path) -> None: ...


class CheckpointManager:
    """Checkpoints fall only on multiples of `stride` steps."""

    def __init__(self, setup: Setup, stride: int) -> None:
        context, self._rank_group = setup.context, setup.rank_group
        self._stage, settings, layout = context.stage, context.job.checkpoint, setup.backend.layout
        self._every = math.ceil(settings.every_steps / stride) * stride
        store = CheckpointStore(context.workspace, self._stage)
        self.saved = restore(store, self._rank_group, settings.keep, layout)
        """The step of the newest checkpoint, or 0."""
        self.resume_from = store.path(self.saved) if self.saved else None
        self.saver = Saver(store, self._rank_group, settings, setup.drafts, layout)
        self.parts: list[Stateful] = []
        if self.saved:
            logger.info(f"{self._stage}: resuming after step {self.saved}")
        meter.record("checkpoint_step", self.saved)
        meter.record("checkpoint_timestamp_seconds", time.time())

    def save_if_due(self, step: int) -> None:
        """Raise `Interrupted` on all ranks if one has been asked to stop."""
        self._rank_group.together(self._rank_group.raise_if_stopping)
        if step % self._every == 0 and step > self.saved:
            with meter.phase("checkpoint"):
                self.saved = step if self.saver.save(step, self._write) else self.saved

    def stop(self, step: int) -> NoReturn:
        """Save a run whose ranks were all interrupted, none of them within a step's updates."""
        if step > self.saved:
            self.saver.save_last(step, self._write)
            self.saved = step
        failure = self.saver.settle()
        self._rank_group.close()
        if failure:
            raise failure
        if self.saved:
            logger.info(f"{self._stage}: stopped with step {self.saved} saved")
        raise StoppedError

    def _write(self, folder: Path) -> None:
        for part in self.parts:
            part.save(folder)
