"""Several machines on this one: a `refine run` for each, with a scratch folder of its own."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from eval.warm import Process, Warm
from refine_core.config.ranks import reserve_port
from refine_core.storage.store import Store

ROOT = Path(__file__).parents[1]
_LONGEST_WAIT = 600
_TIMINGS = ("step_time",)


class Machines:
    def __init__(
        self,
        folder: Path,
        nodes: int = 1,
        env: Mapping[str, str] | None = None,
        warm: Warm | None = None,
    ) -> None:
        self.scratches = [folder / f"scratch-{node}" for node in range(nodes)]
        self._folder, self._env, self._warm = folder, dict(env or {}), warm
        self.runners: list[subprocess.Popen[bytes] | Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self, *arguments: object) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.runners, port = [], reserve_port()
        for node, scratch in enumerate(self.scratches):
            own = {"REFINE_SCRATCH": scratch, "OMP_NUM_THREADS": 1, "PET_NODE_RANK": node}
            own |= {"PET_NNODES": len(self.scratches), "PET_MASTER_ADDR": "127.0.0.1"}
            # Kubeflow's operator also sets the last two.
            own |= {"PET_MASTER_PORT": port, "WORLD_SIZE": len(self.scratches), "RANK": node}
            env = os.environ | {name: str(value) for name, value in own.items()} | self._env
            with (self._folder / f"node-{node}.log").open("wb") as log:
                self.runners.append(self._started(["run", *map(str, arguments)], env, log))

    def _started(
        self, words: list[str], env: Mapping[str, str], log: BinaryIO
    ) -> subprocess.Popen[bytes] | Process:
        if self._warm:
            return self._warm.start(words, ROOT, env, log)
        command = [sys.executable, "-m", "refine_core", *words]
        return subprocess.Popen(
            command, env=env, cwd=ROOT, stdout=log, stderr=log, start_new_session=True
        )

    def run(self, *arguments: object) -> list[int]:
        self.start(*arguments)
        return self.wait()

    @property
    def running(self) -> bool:
        return any(runner.poll() is None for runner in self.runners)

    def until(self, condition: Callable[[], object]) -> bool:
        """Return whether the condition came true before the run ended."""
        deadline = time.monotonic() + _LONGEST_WAIT
        while not condition():
            if not self.running or time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def wait(self) -> list[int]:
        return [runner.wait(_LONGEST_WAIT) for runner in self.runners]

    def kill(self, nodes: Sequence[int] | None = None, sent: int = signal.SIGKILL) -> None:
        """Signal every process of these machines, by default of all."""
        for node, runner in enumerate(self.runners):
            if (nodes is None or node in nodes) and runner.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(runner.pid, sent)

    def wipe(self) -> None:
        for scratch in self.scratches:
            shutil.rmtree(scratch, ignore_errors=True)

    def log(self, node: int = 0) -> str:
        return (self._folder / f"node-{node}.log").read_text()


def results(store: Store) -> dict[str, Any]:
    """All that a run must end with however it was broken: each file's hash, or a log's lines."""
    found: dict[str, Any] = {}
    for key in store.list(""):
        if key.startswith(".") or key == "run.json" or "/checkpoints/" in key:
            continue
        content = store.read(key) or b""
        if key.endswith("/metrics.jsonl"):
            lines = map(json.loads, content.splitlines())
            found[key] = [{k: v for k, v in line.items() if k not in _TIMINGS} for line in lines]
        else:
            found[key] = hashlib.sha256(content).hexdigest()
    stages = json.loads(store.read("run.json") or b"{}").get("stages", {})
    return found | {name: (stage["state"], stage["summary"]) for name, stage in stages.items()}
