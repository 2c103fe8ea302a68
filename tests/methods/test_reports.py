"""A method's part of a report, also in one of 0.1.0, which defines no metrics."""

import json
import shutil

import pytest

from refine_core import Response
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.report.folder import update_gates, write_audit
from refine_core.audit.report.schema import Report
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.methods.registry import load_method, migrate_report
from refine_core.storage.workspace import Workspace
from tests.helpers import call, report

SHOWN = {
    "sft": ["Training objective", "Mean loss per token"],
    "grpo": ["Training objective", "weighted reward"],
    "refiner": ["s repairs", "The learned critic helps", "fixed by the critic", "false alarm"],
    "crystal": ["s knowledge", "Its knowledge helps", "fixed by knowledge", "mean_accuracy_seen"],
    "hindsight": ["Preferences", "The gap between the markers", "prefers the worse answer"],
}


def write(folder, method):
    job, rows = load_method(method).job, [Response(n, f"{n}?", "4", "4") for n in range(40)]
    audited, known = ModelAudit.of(rows, Audit()), Catalog(job.metrics)
    audited.method = job
    names = [name.replace("@K", "@1") for name in job.metrics if known.is_score(name)]
    for number, row in enumerate(audited.rows):
        row.note(**dict.fromkeys(names, number % 4 > 0))
    audited.found.explain(known.set_means, "no data set is so")
    folder.mkdir()
    write_audit(folder, audited.report("test", job.shared_metrics), audited)
    return names[0]


@pytest.mark.parametrize("method", SHOWN)
def test_a_report_without_definitions_is_as_whole_as_one_with_them(tmp_path, method):
    gate = f"{write(new := tmp_path / 'new', method)}>=-0"
    stored = report(old := shutil.copytree(new, tmp_path / "old"))
    del stored["definitions"], stored["verdict"]
    (old / "report.json").write_text(json.dumps(stored))
    assert Report.read(old, migrate_report) == Report.read(new)
    for name in ("new", "old"):
        call("compare", tmp_path / name, tmp_path / name, "--output", tmp_path / f"{name}-versus")
        update_gates(Workspace.at(tmp_path), name, [gate], migrate_report)
    assert report(tmp_path / "old-versus") == report(tmp_path / "new-versus")
    assert (page := (old / "report.html").read_text()) == (new / "report.html").read_text()
    assert [text for text in ["The gate passed", *SHOWN[method]] if text not in page] == []


def test_responses_that_are_audited_again_keep_their_methods_scores(tmp_path):
    write(tmp_path / "first", "refiner")
    said = call("audit", "--responses", tmp_path / "first/responses.jsonl", "--output", tmp_path)
    assert "The learned critic helps" in said.stdout


def test_a_function_cannot_pass_for_a_methods_metric(tmp_path):
    write(tmp_path / "first", "refiner")
    (code := tmp_path / "m.py").write_text("def exact_match(completions, **_): return [7] * 40")
    own = ["audit", f"--metric={code}:exact_match", "--output", tmp_path / "own", "--responses"]
    assert "Rename your function" in call(*own, tmp_path / "first/responses.jsonl", code=2).stderr
    write(tmp_path / "other", "sft")
    call(*own, tmp_path / "other/responses.jsonl")
    versus = ["compare", tmp_path / "first", tmp_path / "own", "--output", tmp_path / "versus"]
    assert "exact_match is another metric in A than in B" in call(*versus, code=2).stderr
