"""The loop is our own: it needs no trainer of another library, and few of their private parts."""

import ast
import inspect
import os
import re
import textwrap

import pytest

from refine_core.training.trainer import train_step
from tests.helpers import ROOT, lines, refine, report

TREES = {path: ast.parse(path.read_text()) for path in ROOT.glob("refine_core/**/*.py")}
NODES = [node for tree in TREES.values() for node in ast.walk(tree)]


@pytest.mark.parametrize("method", ["sft", "grpo", "ppo"])
def test_a_smoke_job_runs_where_trl_and_datasets_cannot_be_imported(tmp_path, monkeypatch, method):
    for name in ("trl", "datasets"):
        (tmp_path / f"{name}.py").write_text(f"raise RuntimeError('{name} was imported')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    said = refine("run", f"jobs/smoke/{method}.yaml", "--output", run := tmp_path / "run").stderr
    assert "was imported" not in said
    assert lines(run / method / "metrics.jsonl")
    assert report(run / "audit")["metrics"]


def test_no_trainer_class_is_imported():
    imports = (node for node in NODES if isinstance(node, ast.Import | ast.ImportFrom))
    names = {alias.name for node in imports for alias in node.names}
    names |= {node.attr for node in NODES if isinstance(node, ast.Attribute)}
    assert "TrainerState" in names
    assert {name for name in names if name.endswith("Trainer")} == set()


def test_the_manual_shows_the_step_and_it_fits_on_a_screen():
    source = textwrap.dedent(inspect.getsource(train_step))
    assert source in (ROOT / "docs/architecture.md").read_text()
    assert len(source.splitlines()) <= 30


def test_the_manual_lists_each_private_member_of_another_library_with_its_test():
    used = {node.attr for node in NODES if isinstance(node, ast.Attribute)}
    used |= {alias.name for n in NODES if isinstance(n, ast.ImportFrom) for alias in n.names}
    ours = {node.name for node in NODES if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {n.id for n in NODES if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    ours |= {
        node.attr
        for node in NODES
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    # Python's own documentation has these.
    public = {"_exit", "_replace", "_asdict", "_fields", "_make"}
    foreign = {name for name in used - ours - public if re.match("_[^_]", name)}
    section = (ROOT / "docs/architecture.md").read_text().partition("## Private members")[2]
    rows = [row.split("|") for row in section.splitlines() if row.startswith("| `")]
    assert foreign <= {name for row in rows for name in re.findall(r"\w+", row[1])}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for row in rows:
        assert f"def {row[3].strip(' `')}(" in tests
