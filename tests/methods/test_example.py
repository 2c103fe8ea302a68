"""The manual's method, installed as a user would install it."""

import json
import re
import shutil
import subprocess
import sys
import time

import jsonschema
import pytest
import yaml

from refine_core import InputError, Response
from refine_core.audit.scored import score
from refine_core.stages.audit import _add_scores
from tests.helpers import REFINE, ROOT, call, job_of, lines, report, sets
from tests.methods.packages import on_path  # noqa: F401

EXAMPLE = ROOT / "examples/rejection_sampling"
FILES = ("pyproject.toml", "refine_rejection.py")
# A model with random weights gets no sum right.
SCORER = "def even(completions, **_): return [len(c[0]['content']) % 2 == 0 for c in completions]"
SMALL = ["model=tiny:causal", "scorer=scorer.py:even", "data.max_train=16", "data.max_eval=8"]
SMALL += ["sample.max_tokens=8", "audit.max_tokens=8", "audit.baselines=[]", "sft.lora=null"]
SMALL += ["sft.max_steps=60", "sft.batch_size=2", "checkpoint.every_steps=2", "output=run"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")  # pip builds in place.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "site", source], check=True)
    yield folder / "site"
    sys.modules.pop("refine_rejection", None)


def test_it_is_short_public_and_on_its_page():
    texts = {name: (EXAMPLE / name).read_text() for name in FILES}
    assert sum(len(text.splitlines()) for text in texts.values()) < 100
    assert "refine_core." not in texts["refine_rejection.py"]
    page = (ROOT / "docs/own-method.md").read_text()
    assert dict(re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL)) == texts


def test_it_trains_resumes_and_reports_its_metric(installed, tmp_path, monkeypatch, on_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scorer.py").write_text(SCORER)
    with monkeypatch.context() as own_path:
        own_path.setattr(sys, "path", [*sys.path])
        on_path(installed)
        call("init", "rejection", "--output", "job.yaml")
        schema = json.loads((tmp_path / "refine-job.schema.json").read_text())
        jsonschema.validate(yaml.safe_load((tmp_path / "job.yaml").read_text()), schema)
        job = ["job.yaml", *sets(*SMALL)]
        assert "Stages: sample, sft, audit" in call("check", *job).stderr
        assert (
            "out of range" in call("check", *job, *sets("audit.gates=worked_rate>2"), code=2).stderr
        )

        with subprocess.Popen([*REFINE, "run", *job]) as runner:
            while runner.poll() is None and not any(tmp_path.glob("run/sft/*/*/manifest.json")):
                time.sleep(0.005)
            runner.terminate()
        assert runner.returncode == 143
        before = lines("run/sft/metrics.jsonl")
        assert 2 <= len(before) < 60
        assert "sample.samples was 4" in call("run", *job, *sets("sample.samples=2"), code=2).stderr
        done = call("run", *job, *sets("audit.gates=worked_rate>=0.9"), code=3)
        assert "sample: already done" in done.stderr
        assert "The gate worked_rate>=0.9 failed: worked_rate is 0 [0, " in done.stderr
        after = lines("run/sft/metrics.jsonl")
        assert (after[: len(before)], after[-1]["step"]) == (before, 60)
        metric = report(tmp_path / "run/audit")["metrics"]["worked_rate"]
        assert (metric["n"], metric["low"], 0 < metric["high"] < 1) == (8, 0, True)
        page = (tmp_path / "run/audit/report.html").read_text()
        assert "<code>worked_rate</code><small>Responses that show a calculation ↑" in page
        again = ["audit", "--responses=run/audit/responses.jsonl", "--scorer=scorer.py:even"]
        call(*again, "--output=again")
        assert report(tmp_path / "again")["metrics"]["worked_rate"] == metric

    on_path(tmp_path)
    assert "If another package has it" in call("check", *job, code=2).stderr
    call("compare", "run", "again", "--output=versus", "--gate=worked_rate>=-0.9")
    assert "Responses that show a calculation" in (tmp_path / "versus/report.html").read_text()


@pytest.mark.parametrize("scores", [{"worked": 1}, {"worked_rate": 2}, {"worked_rate": "yes"}])
def test_a_score_that_the_job_class_does_not_allow_is_refused(installed, on_path, scores):  # noqa: F811
    on_path(installed)
    rows = score([Response(0, "Sum?", "4", "4")], "auto", "strict")
    with pytest.raises(InputError, match="must list that name in `metrics`"):
        _add_scores(rows, lambda *_: scores, job_of("rejection"))
