"""`refine check`."""

import yaml

from refine_core.cli.options import JobFile, Output, Overrides, job_from
from refine_core.methods.registry import METHODS
from refine_core.runs.preflight import check_inputs, run_folder
from refine_core.runs.runner import kept_stages
from refine_core.telemetry.progress import say


def check(job: JobFile, output: Output = None, overrides: Overrides = None) -> None:
    """Load a job and its data without training, and print the job with every default."""
    loaded = job_from(job, overrides, output)
    folder, inputs = run_folder(loaded), check_inputs(loaded)
    kept = kept_stages(loaded, inputs.hashes, folder)
    resolved = loaded.model_dump(mode="json")
    print(yaml.safe_dump(resolved, sort_keys=False, allow_unicode=True), end="", flush=True)
    for name, count in inputs.rows.items():
        say(f"{name}: {count} rows")
    names = [stage.name for stage in METHODS[loaded.method].stages(loaded)]
    states = (f"{name} ({kept[name].state})" if name in kept else name for name in names)
    say(f"Stages: {', '.join(states)}\nThe job and its data load. Output: {folder}")
