"""`checkpoints/step-N/`: a checkpoint counts once its manifest is written, which is last."""

import json
import os
import re
from pathlib import Path

from refine_core.storage.files import remove, sha256, write_json
from refine_core.telemetry.progress import warn

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self._keep = folder, keep

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def commit(self, written: Path, step: int) -> None:
        """Take over a folder that the trainer wrote. Older checkpoints go only after that."""
        target = self.path(step)
        remove(target)
        self.folder.mkdir(parents=True, exist_ok=True)
        written.rename(target)
        files = {}
        for path in sorted(filter(Path.is_file, target.rglob("*"))):
            with path.open("rb") as file:
                os.fsync(file.fileno())
            name = path.relative_to(target).as_posix()
            files[name] = {"size": path.stat().st_size, "sha256": sha256(path)}
        manifest = {"format_version": FORMAT_VERSION, "step": step, "files": files}
        write_json(target / MANIFEST, manifest)
        for old in self._steps()[self._keep :]:
            remove(self.path(old))

    def resume_step(self) -> int:
        """Return the newest whole checkpoint's step, or 0. Damaged newer ones are deleted."""
        for step in self._steps():
            if not (fault := self._fault(self.path(step))):
                return step
            warn(f"Passing over the checkpoint {self.path(step)}: {fault}.")
            remove(self.path(step))
        return 0

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    @staticmethod
    def _fault(checkpoint: Path) -> str | None:
        try:
            files = json.loads((checkpoint / MANIFEST).read_bytes())["files"]
        except (FileNotFoundError, ValueError, KeyError):
            return "it was never finished"
        for name, expected in files.items():
            if not (checkpoint / name).is_file() or sha256(checkpoint / name) != expected["sha256"]:
                return f"{name} is missing or damaged"
        return None
