"""What each stage gained or broke."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

from refine_core import Response
from refine_core.audit.compare import Side
from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.report.folder import read_verdict, update_gates, write_audit, write_gains
from refine_core.audit.report.schema import Report
from refine_core.audit.report.verdict import verdict_of
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.audit.stats import intervals
from refine_core.cli.show import show_report
from refine_core.methods.registry import load_method, migrate_report
from refine_core.storage.workspace import Workspace
from tests.helpers import lines


def model(right, problems=100, gold="4", cut=(), **settings):
    rows = [
        Response(n, f"Question {n}", gold, "4" if n in right else "5", truncated=n in cut)
        for n in range(problems)
    ]
    for row in rows:
        row.columns["kind"] = "ab"[row.id % 2]
    return ModelAudit.of(rows, Audit(**settings))


def written(folder, audited, **more):
    """As the audit's stage does it, with each model against the one before."""
    folder.mkdir(exist_ok=True)
    reports = {n: each.report(n, each.method.shared_metrics) for n, each in audited.items()}
    sides = {name: Side(reports[name], each.rows) for name, each in audited.items()}
    gains = write_gains(folder, sides, itertools.pairwise(sides))
    *_, last = audited
    write_audit(folder, replace(reports[last], gains=gains, **more), audited[last])
    return Report.read(folder)


def said(report):
    return " ".join([verdict_of(report).headline, *verdict_of(report).points])


def test_a_stage_that_broke_something_is_named_though_the_run_gained(tmp_path, capsys):
    audited = {
        "base": model(range(30)),
        "warm": model(range(1, 60)),
        "prefs": model(range(1, 40), cut=range(70, 100)),
        "rl": model(range(1, 90)),
    }
    report = written(tmp_path, audited)
    found = [(g.after, g.fixed, g.broken, g.metrics["accuracy"].value) for g in report.gains]
    assert found == [
        ("warm", 30, 1, pytest.approx(0.29)),
        ("prefs", 0, 20, pytest.approx(-0.2)),
        ("rl", 50, 0, pytest.approx(0.5)),
    ]
    assert verdict_of(report).headline.startswith("89% ")
    assert "prefs is clearly worse than warm in accuracy, truncated_rate." in said(report)
    assert said(report).count("clearly worse") == 1
    assert "From base to warm, accuracy rises: +29.0 points" in said(report)
    assert "It fixes 30 and breaks 1 of the problems." in said(report)
    changes = lines(tmp_path / "prefs-vs-warm/changes.jsonl")
    assert [(c["id"], c["change"]) for c in changes] == [(n, "broken") for n in range(40, 60)]
    page = (tmp_path / "report.html").read_text()
    assert '<a href="prefs-vs-warm/report.html">warm to prefs' in page
    assert "Question 40" in (tmp_path / "prefs-vs-warm/report.html").read_text()
    show_report(report, "page")
    row = next(x for x in capsys.readouterr().out.splitlines() if x.startswith("broken_rate"))
    assert "20 of 100" in row


def test_what_is_clear_alone_may_be_chance_among_several_stages(tmp_path):
    pair = {"base": model(range(50)), "warm": model(range(43))}
    assert "warm is clearly worse" in said(written(tmp_path / "one", pair))
    report = written(tmp_path / "many", pair | {name: model(range(43)) for name in "abcde"})
    assert report.gains[0].metrics["accuracy"].high < 0
    assert "clearly" not in said(report)
    assert "moves by -7.0 points" in said(report)
    assert "From d to e, accuracy is not shown to change" in said(report)


def test_stages_that_change_nothing_are_rarely_called_clear():
    random, problem = np.random.default_rng(0), np.arange(60)

    def is_any_clear(tests):
        found = [intervals.mean(x, problem) for x in random.normal(size=(9, 60))]
        changes = [intervals.difference(*pair) for pair in itertools.pairwise(found)]
        return any(intervals.differs_from_zero(change, 60, tests) for change in changes)

    alone, together = (np.mean([is_any_clear(tests) for _ in range(300)]) for tests in (1, 8))
    assert together < 0.075 < 0.2 < alone


def test_a_metric_of_one_side_is_no_change(tmp_path):
    audited = {"base": model(range(100), 200), "rl": model(range(100), 200)}
    for row in audited["rl"].rows:
        row.note(calibrated_confidence=0.99 if row.correct else 0.01)
    report = written(tmp_path, audited)
    [gain] = report.gains
    assert report.metrics["calibrated_auroc"].value == 1
    assert report.metrics["safe_coverage"].value == 0.5
    assert [name for name in gain.metrics if "calibrated" in name or "safe" in name] == []
    assert gain.clear == []


def test_without_golds_the_users_metric_is_still_compared(tmp_path):
    code = "def says_four(completions, **_): return [x[-1]['content'] == '4' for x in completions]"
    (tmp_path / "m.py").write_text(code)
    how = {"gold": None, "metrics": [f"{tmp_path}/m.py:says_four"]}
    report = written(tmp_path, {"base": model(range(60), **how), "dpo": model(range(9), **how)})
    assert not {"accuracy", "fixed_rate"} & report.gains[0].metrics.keys()
    assert "dpo is clearly lower than base in says_four." in said(report)


def test_one_problem_gives_a_difference_and_no_claim(tmp_path):
    report = written(tmp_path, {"base": model([0], 1), "sft": model([], 1)})
    [gain] = report.gains
    assert (gain.metrics["accuracy"].value, gain.broken, gain.clear) == (-1, 1, [])
    assert "base" not in said(report)


@pytest.mark.parametrize("method", ["sft", "refiner", "crystal", "hindsight"])
def test_a_methods_own_metrics_are_compared_also_by_group(tmp_path, method):
    job = load_method(method).job
    known, audited = Catalog(job.metrics), {}
    names = [name.replace("@K", "@1") for name in job.metrics if known.is_score(name)]
    for stage, every in (("base", 10), ("end", 1)):
        audited[stage] = each = replace(model(range(20), 40, group_by="kind"), method=job)
        each.found.explain(known.set_means, "no data set is so")
        for number, row in enumerate(each.rows):
            row.note(**dict.fromkeys(names, number % every == 0))
    [gain] = written(tmp_path, audited).gains
    assert gain.metrics[names[0]].value == pytest.approx(0.9)
    assert names[0] in gain.clear


def test_models_that_cannot_be_compared_cost_only_their_comparison(tmp_path, caplog):
    audited = {"base": model([0], 9, rules="upstream"), "a": model([0], 9), "b": model([1], 9)}
    assert [gain.after for gain in written(tmp_path, audited).gains] == ["b"]
    assert "a (B) is not compared with base (A)" in caplog.text


def test_a_stages_own_audit_is_told_and_linked(tmp_path):
    written(tmp_path / "rm.audit", {"rm": model(range(7), 10)}, verdict=["<i>So.", "And."])
    own = read_verdict(Workspace.at(tmp_path), "rm.audit")
    report = written(tmp_path / "audit", {"rl": model([0], 9)}, stage_audits=[own])
    assert "rm.audit: <i>So." in verdict_of(report).points
    page = (tmp_path / "audit/report.html").read_text()
    assert '<a href="../rm.audit/report.html">' in page
    assert "<li>&lt;i&gt;So.</li>" in page
    assert "<li>And.</li>" in page
    for stage, gates in (("rm.audit", ["accuracy>=0.1"]), ("audit", [])):
        report = update_gates(Workspace.at(tmp_path), stage, gates, migrate_report)
    assert "rm.audit: <i>So. Its gate accuracy>=0.1 passed." in verdict_of(report).points
    assert "<b>passed</b>" in (tmp_path / "audit/report.html").read_text()


def test_a_report_from_before_these_fields_opens(tmp_path):
    report = written(tmp_path, {"sft": model([0], 9)})
    stored = json.loads((tmp_path / "report.json").read_text())
    del stored["gains"], stored["stage_audits"]
    (tmp_path / "report.json").write_text(json.dumps(stored))
    assert Report.read(tmp_path) == report
