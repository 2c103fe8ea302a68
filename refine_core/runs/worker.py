"""The process that runs one stage, and writes its outcome to a file."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from refine_core.errors import RefineError
from refine_core.methods.registry import METHODS
from refine_core.runs.record import RunRecord
from refine_core.stages import Context
from refine_core.storage.files import write_json


def run_stage(folder: Path, name: str) -> dict[str, Any]:
    job = RunRecord.read(folder).stored_job()
    stage = next(stage for stage in METHODS[job.method].stages(job) if stage.name == name)
    context = Context(job, folder, name)
    try:
        context.folder.mkdir(exist_ok=True)
        return {"summary": stage.run(context)}
    except RefineError as error:
        return {"error": str(error), "exit_code": error.exit_code}
    except Exception as error:
        cause = str(error).partition("\n")[0]
        if isinstance(error, MemoryError) or "out of memory" in cause or "allocate memory" in cause:
            fix = "Lower its per_device_train_batch_size, its batch_size or its token limit"
        elif isinstance(error, OSError) or "No space left" in cause:
            fix = "Check the disk's space and permissions"
        else:
            raise
        return {"error": f"{name}: {cause}. {fix}, then run again.", "exit_code": 1}


def _end_with(parent: int) -> None:
    """A worker whose runner was killed would train on unseen, and keep the run locked."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main() -> None:
    folder, name, outcome_file, parent = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(int(parent),), daemon=True).start()
    write_json(Path(outcome_file), run_stage(Path(folder), name))


if __name__ == "__main__":
    main()
