"""Refine as a user installs it: from what is committed, and away from the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest
import yaml

from tests.helpers import ROOT

pytestmark = pytest.mark.real
PINNED = ["--quiet", "--constraint", ROOT / "constraints.txt"]


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, cwd=cwd, env=env, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    run(
        sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, folder / "clone"
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_of_the_package_and_the_chart(wheel):
    listed = run(
        "git", "ls-tree", "-r", "--name-only", "HEAD", "refine_core", "charts/refine-job", cwd=ROOT
    )
    wanted = {*listed.replace("charts/refine-job", "refine_core/cluster/chart").splitlines()}
    assert wanted - {*zipfile.ZipFile(wheel).namelist()} == {"refine_core/cluster/chart"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_environment_starts_the_demo_runs_a_job_and_renders_it(wheel, tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, refine = (tmp_path / "venv/bin" / name for name in ("pip", "refine"))
    run(pip, "install", *PINNED, "torch")
    run(pip, "install", *PINNED, wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    with subprocess.Popen(
        [refine, "demo"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as demo:
        assert any(line.startswith("warmup steps: ") for line in demo.stderr)
        demo.terminate()
        demo.communicate()
    assert demo.returncode == 143
    (tmp_path / "job.yaml").write_text((ROOT / "jobs/smoke/refine.yaml").read_text())
    assert "accuracy" in run(refine, "run", "job.yaml", cwd=tmp_path)
    assert (tmp_path / "runs/smoke-refine/audit/report.html").is_file()
    rendered = run(refine, "submit", "job.yaml", "--dry-run", cwd=tmp_path)
    assert "PyTorchJob" in [each["kind"] for each in yaml.safe_load_all(rendered)]
    assert "method: ppo" in run(refine, "init", "ppo", cwd=tmp_path)
