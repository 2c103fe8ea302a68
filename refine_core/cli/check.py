"""`refine check`."""

import yaml

from refine_core.cli.options import JobFile, Nproc, Output, Overrides, job_from
from refine_core.methods.registry import METHODS
from refine_core.runs.preflight import check_inputs, check_ranks, location_of
from refine_core.runs.stored import kept_stages
from refine_core.storage.workspace import Workspace
from refine_core.telemetry.progress import say


def check(
    job: JobFile, output: Output = None, overrides: Overrides = None, nproc: Nproc = None
) -> None:
    """Load a job and its data without training, and print the job with every default."""
    loaded = job_from(job, overrides, output)
    check_ranks(loaded, nproc or 1)
    workspace, inputs = Workspace.for_output(location_of(loaded)), check_inputs(loaded)
    kept = kept_stages(loaded, inputs.hashes, workspace)
    resolved = loaded.model_dump(mode="json")
    print(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True), end="", flush=True)
    for name, count in inputs.rows.items():
        say(f"{name}: {count} rows")
    names = [stage.name for stage in METHODS[loaded.method].stages(loaded)]
    states = (f"{name} ({kept[name].state})" if name in kept else name for name in names)
    say(f"Stages: {', '.join(states)}\nThe job and its data load. Output: {workspace.store.uri()}")
