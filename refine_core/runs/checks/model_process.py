"""The check of the model, in a process of its own."""

import os
from typing import Any

from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.launch.child import answer
from refine_core.runs.launch.failures import Failure
from refine_core.runs.launch.worker import import_quickly


def _check(job: dict[str, Any], stages: list[str], target: dict[str, Any]) -> dict[str, Any]:
    model, found = import_quickly("refine_core.runs.checks.model"), Findings()
    model.check_model(parse_job(job, "the job"), stages, Target(**target), found)
    failures = [vars(Failure.of(error)) for error in found.faults.found]
    return {"warnings": found.warnings, "failures": failures}


if __name__ == "__main__":
    answer(_check)
    os._exit(0)  # An orderly exit from torch takes a second.
