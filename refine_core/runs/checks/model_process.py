"""The check of the model, in a process of its own. It answers in the file that it is given."""

import json
import os
import signal
import sys
from pathlib import Path

from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.launch.failures import Failure
from refine_core.runs.launch.worker import import_quickly


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    letter, found = Path(sys.argv[1]), Findings()
    job, stages, target = json.loads(letter.read_bytes())
    model = import_quickly("refine_core.runs.checks.model")
    model.check_model(parse_job(job, "the job"), stages, Target(**target), found)
    failures = [vars(Failure.of(error)) for error in found.faults.found]
    letter.write_text(json.dumps([found.warnings, failures]))
    sys.stderr.flush()
    os._exit(0)  # An orderly exit from torch takes a second.


if __name__ == "__main__":
    main()
