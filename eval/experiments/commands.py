"""Running `refine` from a recipe, and printing what its reports hold."""

import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from refine_core.audit.metrics.compute import Metrics
from refine_core.audit.report.schema import FILE, Report
from refine_core.audit.report.tables import cell
from refine_core.cli.rows import print_rows
from refine_core.config.job import Job
from refine_core.errors import GateError
from refine_core.runs import record
from refine_core.storage.workspace import Workspace

ROOT = Path(__file__).parents[2]


def refine(*arguments: object) -> int:
    """A failed gate leaves a report, so its code is returned. Another failure ends the recipe."""
    words = list(map(str, arguments))
    print(f"$ refine {shlex.join(words)}", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "refine_core", *words]
    code = subprocess.run(command, stdout=sys.stderr, check=False).returncode
    if code not in (0, GateError.exit_code):
        sys.exit(code)
    return code


def write_job(job: Job, path: Path) -> Path:
    values = job.model_dump(mode="json", exclude_unset=True)
    path.write_text(yaml.safe_dump(values, sort_keys=False))
    return path


def fork(source: str, target: str, stages: Sequence[str]) -> None:
    """Start a run with some of another's finished stages."""
    old, new = Workspace.at(source), Workspace.for_output(target)
    if new.store.list(record.FILE):
        return
    run = record.RunRecord.read(old)
    run.stages = {name: run.stages[name] for name in stages}
    with new.owned():
        for key in (key for stage in stages for key in old.store.list(stage)):
            if "/checkpoints/" not in key:
                new.store.write(key, old.pull(key).read_bytes())
        run.write(new)


def is_done(output: str) -> bool:
    return bool(Workspace.at(output).store.list(FILE))


def report_at(output: str) -> Report:
    return Report.read(Workspace.at(output).pull(FILE).parent)


def print_table(title: str, columns: Mapping[str, Metrics], names: Sequence[str]) -> None:
    rows = [[name, *(cell(metrics.get(name)) for metrics in columns.values())] for name in names]
    print_rows([[title, *columns], *(row for row in rows if set(row[1:]) - {"", "undefined"})])
    print()
