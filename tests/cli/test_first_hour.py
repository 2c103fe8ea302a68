import json
import os
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml

from refine_core import load_job
from refine_core.cli.main import COMMANDS
from refine_core.methods.registry import own_methods
from refine_core.runs.jobs.schema import job_schema
from tests.helpers import REFINE, call, jsonl, sets
from tests.runs.test_jobs import SHIPPED

SCHEMA = jsonschema.Draft7Validator(job_schema())


@pytest.mark.parametrize("method", own_methods())
def test_a_starter_passes_its_check(tmp_path, method):
    call("init", method, "--output", job := tmp_path / "job.yaml")
    SCHEMA.validate(yaml.safe_load(job.read_text()))
    assert json.loads((tmp_path / "refine-job.schema.json").read_text()) == job_schema()
    small = "tiny:seq2seq" if "t5" in load_job(job).model else "tiny:causal"
    models = sets(f"model={small}", *[f"teacher.model={small}"] * (method == "distill"))
    said = call("check", job, *models, "--output", tmp_path / "run").stderr
    assert ("  no loss | " if method == "reward_model" else "     loss | ") in said
    assert "GB of memory" in said
    assert "Cannot check" not in said
    assert "is there already" in call("init", method, "--output", job, code=2).stderr


@pytest.mark.parametrize("name", ["a: b #1.csv", "yes", "it's [x], é\n.csv", "007"])
def test_a_files_name_stays_text_in_a_starter(tmp_path, name):
    (job := tmp_path / "job.yaml").write_text(call("init", "sft", "--data", name).stdout)
    data = load_job(job).data
    assert ([source.path for source in data.train], data.eval) == ([name], None)


def test_the_schema_takes_every_shipped_job():
    jsonschema.Draft7Validator.check_schema(json.loads(call("schema").stdout))
    for path in SHIPPED:
        for job in (yaml.safe_load(path.read_text()), load_job(path).model_dump(mode="json")):
            assert [error.message for error in SCHEMA.iter_errors(job)] == [], path


@pytest.mark.parametrize(
    "change",
    [
        {"method": "kto"},
        {"grpo": {}},
        {"sft": {"batch_size": 0}},
        {"sft": {"learning_rate": "fast"}},
        {"data": {"train": [{"path": "a", "wieght": 2}]}},
        {"report_to": "comet"},
    ],
)
def test_the_schema_refuses(change):
    job = {"name": "a", "method": "sft", "model": "m", "data": {"train": "a"}}
    assert SCHEMA.is_valid(job)
    assert not SCHEMA.is_valid(job | change)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("refine che", ["check", "check-judge"]),
        ("refine init cr", ["crystal"]),
        ("refine data convert a --sk", ["--skip-bad-rows"]),
    ],
)
def test_completion_in_bash(typed, offered):
    script = (
        'source <(_REFINE_COMPLETE=source_bash refine); COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))'
    )
    script += '; _refine_completion refine; echo "${COMPREPLY[@]}"'
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}  # noqa: PTH120
    done = subprocess.run(
        ["bash", "-c", script, "bash", *typed.split()],
        env=env,
        capture_output=True,
        text=True,
        check=True,
    )
    assert done.stdout.split() == offered


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *REFINE[1:], *map(str, arguments)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in said.splitlines()}


def test_help_and_data_import_nothing_heavy(tmp_path):
    assert imported("--help") & {"typer", "pydantic", "numpy", "torch"} == {"typer"}
    path = jsonl(tmp_path / "a.jsonl", [{"question": "q", "gold": 1}])
    assert imported("data", "inspect", path) & {"pydantic", "numpy", "torch"} == {"pydantic"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_help(name):
    assert call(name, "--help").stdout.startswith(f"Usage: refine {name} ")


def test_what_an_error_says_to_write_in_a_job_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text(
        "question;answer\n" + "".join(f"Q{n};{n},5\n" for n in range(9))
    )
    (job := tmp_path / "job.yaml").write_text(call("init", "sft", "--data", "a.csv").stdout)
    check = ["check", job, "--set", "model=tiny:causal"]
    [source] = re.findall("`({path.*?})`", call(*check, code=2).stderr)
    resolved = call(*check, "--set", f"data.train={source}").stdout
    assert call(*check, "--set", "data.train.decimal=comma").stdout == resolved
    job.write_text(call("init", "sft", "--data", "a.csv", "--decimal", "comma").stdout)
    assert call(*check).stdout == resolved
