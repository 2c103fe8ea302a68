"""A run notices a change to any of the user's code that it ran, and to nothing else."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from refine_core import InputError, load_job, run_job
from refine_core.audit.report.schema import Report
from refine_core.cluster.bundle import Bundle
from refine_core.config.ranks import Ranks
from refine_core.runs.checks.preflight import check_inputs
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.launch.worker import run_stage
from refine_core.storage.files import sha256, write_text
from refine_core.user_code.functions import code_digest
from tests.helpers import ROOT

MAIN = """\
import importlib, math, os, sys
sys.path.append(os.path.join(os.path.dirname(__file__), "vendor"))
import a_library, beside, vendored
from parts import first
from refine_core.methods.refiner.tasks.math import Math
importlib.import_module("com" + "puted")

def one(gold, **kwargs):
    import late.inner.deep
    importlib.import_module("named")
    return [1] * len(gold)

def never_called():
    import absent, broken

class Own(Math):
    pass
"""
USED = {
    "main.py": MAIN,
    "beside.py": "import further",
    "further.py": "import beside",
    "parts/__init__.py": "",
    "parts/first.py": "from . import second\nfrom .third import X",
    "parts/second.py": "",
    "parts/third.py": "X = 1",
    "late/inner/deep.py": "from ..timeout import *",
    "late/timeout.py": "",
    "vendor/vendored.py": "",
    "computed.py": "",
    "named.py": "",
    "broken.py": "def",
}
UNUSED = ["notes.py", "parts/unused.py", "late/unused.py", "math.py", "../lib/a_library.py"]
ROLES = {
    "grpo.rewards": ("grpo", "one", "grpo"),
    "ppo.rewards": ("ppo", "one", "ppo"),
    "scorer": ("grpo", "one", "grpo"),
    "audit.metrics": ("sft", "one", "audit"),
    "task": ("refiner", "Own", "warmup"),
}


def edit(path):
    with Path(path).open("a") as file:
        file.write("\nCHANGED = 1\n")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    for name, text in (USED | dict.fromkeys(UNUSED, "")).items():
        write_text((tmp_path / "code" / name).resolve(), text)
    (tmp_path / "lib/a_library-1.0.dist-info").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "lib")])
    yield
    forget(tmp_path)


def forget(folder):
    """As a new process would start."""
    sys.path[:] = [x for x in sys.path if not x.startswith(str(folder)) or x.endswith("/lib")]
    for name, module in [*sys.modules.items()]:
        if name.startswith("late") or str(folder) in str(vars(module).get("__file__")):
            del sys.modules[name]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def stage(order, *_):
        (tmp_path / "run" / order.stage / "result").touch()
        if order.stage == "audit":
            Report("scripted", {}).write(tmp_path / "run/audit")
        orders.append(order)
        return {}, None

    def run(key, code, **options):
        orders.clear()
        method, name, _ = ROLES[key]
        keys = [f"output={tmp_path / 'run'}", f"{key}={code}:{name}", "data.max_train=20"]
        run_job(load_job(ROOT / f"jobs/smoke/{method}.yaml", keys), **options)
        return orders

    orders = []
    monkeypatch.setattr("refine_core.runs.runner.launch", stage)
    for name in ("_check_model", "check_golds"):
        monkeypatch.setattr(f"refine_core.runs.checks.checkup.{name}", lambda *_: None)
    return run


@pytest.mark.parametrize("code", ["code/main.py", "main"])
def test_every_module_that_is_imported_counts_and_no_other(run, tmp_path, monkeypatch, code):
    monkeypatch.chdir("code" if code == "main" else ".")
    run("grpo.rewards", code)
    for name in UNUSED:
        edit(tmp_path / "code" / name)
    assert run("grpo.rewards", code) == []
    for name, text in USED.items():
        edit(tmp_path / "code" / name)
        with pytest.raises(InputError, match=r"content of grpo\.rewards.* has changed"):
            run("grpo.rewards", code)
        (tmp_path / "code" / name).write_text(text)


@pytest.mark.parametrize("key", ROLES)
def test_each_kind_of_code_may_move_but_not_change(run, tmp_path, key):
    stage = ROLES[key][2]
    [order] = [each for each in run(key, "code/main.py") if each.stage == stage]
    edit("code/further.py")
    with pytest.raises(InputError, match=r"\(further\) has changed.*stage has not used it"):
        run_stage(order, Ranks())
    with pytest.raises(InputError, match=rf"(?s){key}.* \(further\) has changed.*--redo {stage} "):
        run(key, "code/main.py")
    assert run(key, "code/main.py", redo=stage)[0].stage == stage
    shutil.move("code", "moved")
    forget(tmp_path)
    assert run(key, tmp_path / "moved/main.py") == []


def test_a_run_that_recorded_only_the_file_resumes_and_is_watched_from_then_on(run, tmp_path):
    run("grpo.rewards", "code/main.py")
    stored = json.loads((path := tmp_path / "run/run.json").read_text())
    assert stored["inputs"]["grpo.rewards"] == sha256(Path("code/main.py"))
    stored["inputs"] = {key: x for key, x in stored["inputs"].items() if "(" not in key}
    path.write_text(json.dumps(stored))
    assert run("grpo.rewards", "code/main.py") == []
    edit("code/beside.py")
    with pytest.raises(InputError, match=r"\(beside\) has changed"):
        run("grpo.rewards", "code/main.py")


@pytest.mark.parametrize(
    ("folder", "code"), [(".", "code/main.py"), ("code", "main"), ("code/parts", "../main.py")]
)
def test_a_pod_finds_the_same_hashes(tmp_path, monkeypatch, folder, code):
    monkeypatch.chdir(folder)
    job = load_job(ROOT / "jobs/smoke/grpo.yaml", [f"grpo.rewards={code}:one"])
    bundle, on_laptop = Bundle(job, "s3://up", imports=True), check_inputs(job).hashes
    assert len(bundle.files) == len(USED)
    for name, text in bundle.files.items():
        write_text(tmp_path / "pod" / name, text)
    monkeypatch.chdir(tmp_path / "pod")
    shutil.rmtree(tmp_path / "code")
    forget(tmp_path)
    assert check_inputs(parse_job(bundle.job, "the job")).hashes == on_laptop


def test_an_audits_hash_of_its_scorer_covers_the_imports():
    before = code_digest(["math", "code/main.py:one"], with_imports=True)
    edit("code/further.py")
    assert code_digest(["math", "code/main.py:one"], with_imports=True) != before
