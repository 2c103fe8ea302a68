"""The weights that have done best on the held-out rows so far."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from refine_core.models.value_head import VALUE_HEAD
from refine_core.storage.files import remove
from refine_core.training.backends.base import Backend
from refine_core.training.setup import Setup

_STATE, _WEIGHTS = "best.json", "best.safetensors"


def trained_weights(backend: Backend) -> Iterator[tuple[str, Tensor]]:
    """Those that the export gets, whole and in fp32, one at a time. All ranks take part."""
    for name, weight in backend.model.named_parameters():
        if weight.requires_grad and not name.startswith(f"{VALUE_HEAD}."):
            yield name, backend.gather(weight)


class Best:
    """They go into each checkpoint, so a resumed run makes the same choice.

    Of equal scores the later one wins.
    """

    def __init__(self, setup: Setup, last_step: int) -> None:
        self._setup, self._last_step = setup, last_step
        self._leads, self._file = setup.context.ranks.leads, setup.drafts / _WEIGHTS
        self.step, self._score = 0, 0.0
        self.metrics: Mapping[str, float | None] = {}

    def consider(self, step: int, score: float, metrics: Mapping[str, float | None]) -> None:
        """All ranks call this, with one score, of which more is better."""
        if self.step and not score >= self._score:
            return
        self.step, self._score, self.metrics = step, score, metrics
        if step == self._last_step:
            return
        every = trained_weights(self._setup.backend)
        weights = {name: weight.cpu().contiguous() for name, weight in every if self._leads}
        if self._leads:
            self._clear()
            save_file(weights, self._file)

    def restore(self, model: Any) -> None:
        if self.step not in (0, self._last_step):
            with safe_open(self._file, "pt") as stored:
                for name in stored.keys():  # noqa: SIM118
                    model.get_parameter(name).data.copy_(stored.get_tensor(name))

    def save(self, folder: Path) -> None:
        if self._leads:
            (folder / _STATE).write_text(json.dumps([self.step, self._score, self.metrics]))
            if self.step not in (0, self._last_step):
                _link(self._file, folder / _WEIGHTS)

    def load(self, folder: Path) -> None:
        self.step, self._score, self.metrics = json.loads((folder / _STATE).read_bytes())
        if self._leads and self.step not in (0, self._last_step):
            self._clear()
            _link(folder / _WEIGHTS, self._file)

    def _clear(self) -> None:
        """The file is never written over, as checkpoints share it."""
        remove(self._file)
        self._file.parent.mkdir(parents=True, exist_ok=True)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, target)
