"""Stores runs that a release stopped: `python -m tests.promises.release`.

The commit's own code, from `git archive`, runs each job of `cases.py`, gets SIGTERM, and then
finishes a copy. An archive is never made again: it stands for users' stored runs.

    jobs/, settings.md         as the release had them; jobs.json is what it read each job as
    CASE/job.yaml              beside its data, its rewards and its model, base/
    CASE/run/                  the stopped run
    CASE/after/                of the finished copy: run.json, the logs and the last model's weights
"""

import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from eval.warm import Warm
from tests.promises.cases import CASES

COMMIT = "70bc351"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ARCHIVE = HERE / f"release-{COMMIT}.tar.xz"

# A step takes milliseconds, so a signal from outside would hit another one each time.
_STOPPER = """
import os, signal, sys, time

def stop(event, arguments):
    if event == "open" and arguments[1] == "a" and "STOP_AT" in os.environ:
        stage, step = os.environ["STOP_AT"].split(":")
        if str(arguments[0]).endswith(f"/{stage}/metrics.jsonl"):
            with open(arguments[0]) as log:
                is_due = len(log.readlines()) + 1 == int(step)
            if is_due:
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(1)

sys.addaudithook(stop)
"""


def check_out(folder):
    """With STOP_AT=STAGE:N, this copy gets SIGTERM as it writes that line of its metrics."""
    packed = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(folder, filter="data")
    (folder / "sitecustomize.py").write_text(_STOPPER)
    return folder


def run(warm, folder, *arguments, code=0, **env):
    """Return all that the command printed."""
    with tempfile.TemporaryFile("w+") as log:
        process = warm.start(arguments, folder, os.environ | env, log)
        try:
            ended = process.wait(300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        said = log.read()
    assert ended == code, said
    assert "Traceback" not in said, said
    return said


def write_inputs(code, folder):
    """The release makes the rows and the models, since its modules stay where they are."""
    env = os.environ | {"PYTHONPATH": str(code)}
    subprocess.run([sys.executable, "-P", HERE / "cases.py", folder], env=env, check=True)


def store(warm, folder):
    case = CASES[folder.name]
    command = ["run", "job.yaml", "--nproc", case.ranks]
    copy = folder / "copy"
    if case.lines:
        run(warm, folder, *command, code=143, STOP_AT=f"{case.stage}:{case.lines}")
        shutil.copytree(folder / "run", copy)
    run(warm, folder, *command, "--output", "copy")
    weights = copy / case.trained[-1] / "model/model.safetensors"
    logs = [path for name in case.trained for path in (copy / name).glob("*.jsonl")]
    for path in [copy / "run.json", weights, *logs]:
        (kept := folder / "after" / path.relative_to(copy)).parent.mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, kept)
    shutil.rmtree(copy)


def pack(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    with tarfile.open(ARCHIVE, "x:xz", preset=9) as archive:
        for path in sorted(files):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


def main():
    with tempfile.TemporaryDirectory() as name:
        code, folder = check_out(Path(name, "code")), Path(name, "runs")
        write_inputs(code, folder)
        with Warm(code) as warm:
            for case in CASES:
                store(warm, folder / case)
        pack(folder)


if __name__ == "__main__":
    main()
