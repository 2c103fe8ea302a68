"""What a check is, and how it runs commands: offline, into a log, and within its part's time."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from eval.gpu_check.models import Shape, Size

ROOT = Path(__file__).parents[2]
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}

Figures = dict[str, float]


class CheckFailedError(Exception):
    pass


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckFailedError(otherwise)


@dataclass(frozen=True)
class Harness:
    size: Size
    has_gpu: bool
    shared: Path
    """For models and runs that later checks use too."""
    folder: Path
    """This check's own, which is deleted after it."""
    log: Path
    deadline: float

    def model(self, shape: Shape) -> Path:
        folder = self.shared / shape.kind
        return folder if folder.exists() else shape.save(folder)

    def job(self, method: str, output: Path, settings: Sequence[str], *flags: str) -> list[str]:
        """The command for a method's smoke job, on this size's model of the same kind."""
        job = ROOT / f"jobs/smoke/{method}.yaml"
        shape = self.size.seq2seq if "tiny:seq2seq" in job.read_text() else self.size.causal
        every = [f"model={json.dumps(str(self.model(shape)))}", "engine=transformers", *settings]
        command = ["-m", "refine_core", "run", str(job), f"--output={output}", "--nproc=1"]
        return [*command, *flags, *(f"--set={setting}" for setting in every)]

    def run(
        self, command: Sequence[str], kill_if: Callable[[], bool] = lambda: False, **variables: str
    ) -> str:
        """Run Python, and return what it printed. A traceback is a failure, whatever follows."""
        require(time.monotonic() < self.deadline, "its part's time was used up")
        with self.log.open("a+b") as log:
            log.write(f"$ python {shlex.join(command)}\n".encode())
            log.flush()
            start = log.tell()
            code = self._wait(command, kill_if, variables)
            log.seek(start)
            printed = log.read().decode(errors="replace")
        errors = [line for line in printed.splitlines() if line.startswith("Error: ")]
        said = (errors or printed.strip().splitlines() or [""])[-1]
        require(code in (0, None), f"exit code {code}: {said}")
        require("Traceback" not in printed, "it printed a traceback")
        require("CUDA Error" not in printed, "it printed a CUDA error")  # vLLM's allocator goes on.
        return printed

    def kill_and_resume(self, command: Sequence[str], stage: Path) -> None:
        """SIGKILL all of a run's processes once the stage has a checkpoint, and run it again."""
        self.run(command, kill_if=lambda: any(stage.glob("checkpoints/step-*/manifest.json")))
        require(f"{stage.name}: resuming after step" in self.run(command), "it did not resume")

    @contextmanager
    def running(
        self, command: Sequence[str], **variables: str
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Python, which is killed with all that it started when the block ends."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with (
            self.log.open("ab") as log,
            subprocess.Popen(
                [sys.executable, *command],
                env=os.environ | _OFFLINE | {"PYTHONPATH": path} | variables,
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def _wait(
        self, command: Sequence[str], kill_if: Callable[[], bool], variables: dict[str, str]
    ) -> int | None:
        """Return the exit code, or None if `kill_if` ended the command."""
        with self.running(command, REFINE_SERVER_WAIT_SECONDS="480", **variables) as process:
            while process.poll() is None and not kill_if():
                require(time.monotonic() < self.deadline, "it ran out of its part's time")
                time.sleep(0.02)
            return process.returncode


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Harness], Figures]
    """Raises `CheckFailedError` unless all is well."""
    needs: Sequence[str] = ()
    """Optional packages."""
