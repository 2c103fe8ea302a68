import io
import json
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from refine_core.cli.main import main
from refine_core.config.job import Source
from refine_core.context import Context
from refine_core.data.columns.fields import Fields
from refine_core.data.formats.rows import Origin, Row
from refine_core.data.records import Conversation, Problem
from refine_core.grading.trace import render
from refine_core.runs.jobs.loading import parse_job
from refine_core.storage.workspace import Workspace
from tests import forking

ROOT = Path(__file__).parents[1]
REFINE = [sys.executable, "-m", "refine_core"]
GPU_PINS = ROOT / "images/gpu-requirements.txt"
POWER_TOWER = "9^{9^{9^{9^{9}}}}"


def trace(**changes):
    """The method's test trace T: it cites the facts and the plan, and answers 4 with 8/10."""
    blocks = {
        "understanding": "We need a sum.",
        "facts": "- Two and two.",
        "plan": "1. Add them.",
        "think": "By <facts> and <plan>, 2 + 2 = 4.",
        "final_answer": "\\boxed{4}",
        "self_assessment": "I checked it.\nConfidence: 8/10",
    }
    return render({tag: body for tag, body in (blocks | changes).items() if body is not None})


def refine(*arguments, code=0, cwd=ROOT):
    arguments = [*map(str, arguments)]
    if forking.can_fork():
        done = forking.run(arguments, cwd)
    else:
        command = [*REFINE, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stderr
    return done


def call(*arguments, code=0):
    """As `refine`, but in this process, which spares the imports."""
    out, err, ended = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO(), None
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        patch("sys.argv", ["refine", *map(str, arguments)]),
    ):
        try:
            main()
        except SystemExit as exit_:
            ended = exit_.code
    assert ended == code, err.getvalue()
    return subprocess.CompletedProcess(
        arguments, code, out.buffer.getvalue().decode(), err.getvalue()
    )


def sets(*overrides):
    return [part for override in overrides for part in ("--set", override)]


def pins(text):
    return dict(line.lower().split("==") for line in text.splitlines() if line[:1].isalpha())


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def fields_of(values, place):
    name = place.partition(",")[0]
    return Fields(Row(values, place, Origin(name, Source(path=name))))


def lines(path):
    with Path(path).open() as file:
        return [json.loads(line) for line in file]


def report(folder):
    return json.loads((folder / "report.json").read_text())


def job_of(method, **keys):
    base = {"name": "t", "model": "tiny:causal", "data": {"train": "builtin:arithmetic"}}
    return parse_job(base | {"method": method} | keys, "job.yaml")


def context_of(folder, method, **keys):
    (folder / method).mkdir(parents=True, exist_ok=True)
    return Context(job_of(method, **{"precision": "fp32"} | keys), Workspace.at(folder), method)


def problems(count):
    return [Problem(i, f"What is {i} + {'1' * (i % 5 + 1)}?", str(i)) for i in range(count)]


def exchange(question, answer, id=0):
    turns = ({"role": "user", "content": question}, {"role": "assistant", "content": answer})
    return Conversation(id, turns)


def template(name):
    """A real model's chat template, from the copies that TRL ships."""
    import trl

    return str(Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja")
