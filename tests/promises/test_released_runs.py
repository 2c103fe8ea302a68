"""Runs of the release go on here as they did there. If one fails, migrate: never store it again."""

import json
import math
import os
import shutil
import subprocess

import pytest
from numpy.linalg import norm
from safetensors.numpy import load_file

from tests.helpers import REFINE, lines, refine, report
from tests.promises.cases import CASES, STOPPED, UNBROKEN
from tests.promises.release import COMMIT, check_out, run

# Rounding moves a figure by under a tenth of this, and the loss of any state by far more.
TOLERANCE = 1e-3
TRAINING = {"loss", "grad_norm", "learning_rate", "reward", "eval_loss", "eval_reward"}

# The release logged the mean of its passes' figures, where these are now of the whole step.
# tests/training/test_parity.py compares them with TRL's in steps of one pass.
PER_PASS = ("entropy", "kl", "clip_ratio/")
# TRL shuffled the rows among the passes, within each of which the experts are balanced.
SHUFFLED = {"grpo-experts"}


def tiers(names, quick=(), real=()):
    slow = [pytest.mark.real, pytest.mark.exhaustive]
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(real, pytest.mark.real)
    assert marks.keys() <= {*names}
    return [pytest.param(name, marks=marks.get(name, slow)) for name in names]


@pytest.fixture
def folder(name, released, tmp_path):
    return shutil.copytree(released / name, tmp_path / name)


def gap(found, expected):
    """Relative to the expected figure, or to 0.01 if that is smaller."""
    if isinstance(found, int | float) and isinstance(expected, int | float):
        return abs(found - expected) / max(abs(expected), 0.01)
    return 0 if found == expected else math.inf


def assert_small(what, gaps, limit=TOLERANCE):
    print(f"{what}: the largest gap is {max(gaps.values()):.1e}")
    large = {name: f"{size:.1e}" for name, size in gaps.items() if not size <= limit}
    assert not large, f"{what}: {large}"


def assert_same_curve(stage, found, expected, only):
    """Further metrics may join."""
    assert [line["step"] for line in found] == [line["step"] for line in expected]
    names = {name for line in expected for name in line} - {"loss/reply"}  # It equalled `loss`.
    assert names - {name for line in found for name in line} == set()
    names = {name for name in names if not (stage == "grpo" and name.startswith(PER_PASS))}
    gaps = {
        f"{name} at {then['step']}": gap(now.get(name), then.get(name))
        for now, then in zip(found, expected, strict=True)
        for name in sorted(only or names - {"step_time"})
    }
    assert_small(stage, gaps)


def assert_same_weights(found, expected, base):
    """Each tensor's gap counts beside the way that training has moved it."""
    found, expected, base = (load_file(f / "model.safetensors") for f in (found, expected, base))
    assert found.keys() == expected.keys()
    gaps = {k: norm(found[k] - w) / max(norm(base[k] - w), 1e-4) for k, w in expected.items()}
    assert_small("weights", gaps, 10 * TOLERANCE)


def assert_ends_as_then(folder, only=None):
    case, now, then = CASES[folder.name], folder / "run", folder / "after"
    if folder.name == "sft-own-deepspeed":  # The release logged the rate of the next step.
        only = {"loss", "grad_norm", "eval_loss"}
    ours, theirs = (json.loads((f / "run.json").read_text())["stages"] for f in (now, then))
    assert [*ours] == [*theirs]
    for stage in case.trained:
        assert_same_curve(stage, *(lines(f / stage / "metrics.jsonl") for f in (now, then)), only)
        summary, expected = (stages[stage]["summary"] for stages in (ours, theirs))
        assert_small("summary", {key: gap(summary.get(key), expected[key]) for key in expected})
    model = f"{case.trained[-1]}/model"
    assert_same_weights(now / model, then / model, folder / "base")
    assert report(now / "audit")["metrics"]


def assert_resumes(folder, finish, only=None):
    stage = CASES[folder.name].stage
    [checkpoint] = (folder / "run" / stage).glob("checkpoints/step-*")
    before = lines(log := folder / "run" / stage / "metrics.jsonl")
    assert f"{stage}: resuming after step {checkpoint.name.removeprefix('step-')}\n" in finish()
    assert lines(log)[: len(before)] == before
    assert all(line["grad_norm"] > 0 for line in lines(log)[: len(before) + 2])
    assert_ends_as_then(folder, only)


@pytest.mark.parametrize(
    "name",
    tiers(
        STOPPED,
        quick=("sft-lora", "ppo-lora", "grpo", "crystal"),
        real=("refine", "refiner", "hindsight", "sft-zero2-two", "grpo-lora-two", "sft-zero3-two"),
    ),
)
def test_a_stopped_run_ends_as_it_did_then(warm, name, folder):
    command = ["run", "job.yaml", "--nproc", CASES[name].ranks]
    assert_resumes(folder, lambda: run(warm, folder, *command))


@pytest.mark.parametrize(
    "name",
    tiers(
        [name for name, case in STOPPED.items() if case.ranks == 2],
        real=("ppo-two", "grpo-lora-zero3-two", "sft-zero2-two"),
    ),
)
def test_a_run_of_two_ranks_is_finished_by_one(warm, name, folder):
    """Some metrics are means of each rank's or each pass's own, and so depend on their number."""
    assert_resumes(folder, lambda: run(warm, folder, "run", "job.yaml", "--nproc", 1), TRAINING)


@pytest.mark.parametrize(
    "name",
    tiers(
        [name for name in STOPPED | UNBROKEN if name not in SHUFFLED],
        real=("sft-lora", "grpo", "ppo-lora", "refine", "refiner", "crystal", "hindsight"),
    ),
)
def test_a_new_run_of_its_job_has_the_releases_curve(warm, name, folder):
    shutil.rmtree(folder / "run", ignore_errors=True)
    # The upgrade step of CHANGELOG.md.
    as_before = ["--set=traces.hint_share=0"] if CASES[name].method == "refine" else []
    run(warm, folder, "run", "job.yaml", "--nproc", CASES[name].ranks, *as_before)
    assert_ends_as_then(folder)


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sft-lora", "grpo-lora-two", "ppo-zero3-two"])
def test_the_releases_own_code_stops_a_run_that_is_finished_here(name, folder, tmp_path):
    """Nothing here is forked, and the stopped run is of this machine and its libraries."""
    try:
        code, case = check_out(tmp_path / "code"), CASES[name]
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this checkout lacks the commit {COMMIT}")
    shutil.rmtree(folder / "run")
    command = ["run", "job.yaml", "--nproc", str(case.ranks)]
    env = os.environ | {"PYTHONPATH": str(code), "STOP_AT": f"{case.stage}:6"}
    assert subprocess.run([*REFINE, *command], cwd=folder, env=env, check=False).returncode == 143
    [manifest] = (folder / "run" / case.stage).glob("checkpoints/step-6/manifest.json")
    assert json.loads(manifest.read_text())["format_version"] == 1
    assert_resumes(folder, lambda: refine(*command, cwd=folder).stderr)
