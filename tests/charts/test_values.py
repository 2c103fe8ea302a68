"""What holds for both charts."""

import json
import subprocess
import sys
import tomllib
import zipfile
from shutil import copytree, ignore_patterns

import pytest
import yaml

from tests import manifests
from tests.helpers import ROOT
from tests.kube import JOB_CHART, PLATFORM_CHART, helm, run, unseen

pytestmark = pytest.mark.real
BOTH = pytest.mark.parametrize("chart", [JOB_CHART, PLATFORM_CHART], ids=["job", "platform"])
JOB = unseen("x", {"job": "method: sft"})
OPEN = {"labels", "requests", "seccompProfile", "capabilities"}


def defaults(chart):
    return yaml.safe_load((chart / "values.yaml").read_text())


def with_typos(section, found, above="top"):
    """Add a key of its own to each section that has defaults."""
    found.append(typo := f"typoIn{above.title()}{len(found)}")
    below = {k: v for k, v in section.items() if isinstance(v, dict) and v and k not in OPEN}
    return {typo: 1} | {key: with_typos(value, found, key) for key, value in below.items()}


@BOTH
def test_a_mistyped_key_is_refused_at_any_depth(chart):
    values = with_typos(defaults(chart), typos := [])
    said = helm("template", "x", chart, values, ok=False)
    assert len(typos) > 5
    assert [typo for typo in typos if typo not in said] == []


@BOTH
def test_the_schema_names_no_value_that_has_no_default(chart):
    schema = json.loads((chart / "values.schema.json").read_text())
    assert schema["properties"].keys() - defaults(chart).keys() == {"global"}


@BOTH
def test_the_chart_lints_and_has_the_packages_version(chart):
    values = yaml.safe_dump(JOB if chart == JOB_CHART else {})
    assert "0 chart(s) failed" in run("helm", "lint", "--strict", chart, "-f", "-", input=values)
    about = yaml.safe_load((chart / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert about["version"] == about["appVersion"] == version


def test_the_ready_manifests_are_current_and_accepted(accept):
    shipped = {path: path.read_text() for path in manifests.FOLDER.iterdir()}
    assert shipped == manifests.rendered(), manifests.__doc__
    objects = [each for text in shipped.values() for each in yaml.safe_load_all(text)]
    assert accept(objects).count("pytorchjob") == len(shipped)


def test_the_wheel_holds_the_job_chart(tmp_path):
    hidden = ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    copy = copytree(ROOT, tmp_path / "source", symlinks=True, ignore=hidden)
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    subprocess.run([*command, "-w", tmp_path, copy], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "wheel")
    shipped = tmp_path / "wheel/refine_core/cluster/chart"
    assert (
        helm("install", "x", shipped, JOB, "--dry-run=client").partition("MANIFEST")[2]
        == (helm("install", "x", JOB_CHART, JOB, "--dry-run=client").partition("MANIFEST")[2])
        != ""
    )
