"""One scorer for the reward, the audit, comparisons and gates, and what it adds to a report."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from refine_core import InputError, Response, audit_responses, load_job
from refine_core.audit.stats.classes import macro_f1
from refine_core.runs.checks.preflight import check_inputs
from refine_core.storage.files import write_text
from tests.helpers import ROOT, call, job_of, jsonl, lines, refine, report, sets

TASK = """
def has_word(completions, word, **_):
    return [None if w == "?" else w in c[0]["content"] for c, w in zip(completions, word)]
async def length(completions, **_):
    return [len(c[0]["content"]) for c in completions]
def half(completions, **_):
    return [0.5] * len(completions)
def as_text(completions, **_):
    return [text.strip() == "a" for text in completions]
def accuracy(completions, **_):
    return [1] * len(completions)
def leaves(completions, **_):
    raise SystemExit(0)
def lazily(completions, **_):
    return (1 / 0 for _ in completions)
def by_place(completions, **_):
    return {0: 1}
def huge(completions, **_):
    return [1e308]
"""
WORDS = [
    {"question": f"Say w{n}.", "word": f"w{n}", "response": f"w{n - n % 2}!"} for n in range(10)
]


@pytest.fixture(autouse=True)
def task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "task.py", TASK)


def audit(folder, rows, *flags, code=0):
    file = jsonl(folder.with_suffix(".jsonl"), rows)
    return call("audit", "--responses", file, "--output", folder, *flags, code=code)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcd")), min_size=1))
def test_macro_f1_is_scikit_learns(pairs):
    rows = [Response(n, f"q{n}", gold, given) for n, (gold, given) in enumerate(pairs)]
    golds, answers = zip(*pairs, strict=True)
    expected = f1_score(golds, answers, labels=sorted({*golds}), average="macro")
    assert audit_responses(rows, scorer="label")["macro_f1"].value == pytest.approx(expected)


@pytest.mark.parametrize(
    "shares", [[0.5, 0.5], [0.9, 0.07, 0.03], [0.1] * 10, [0.02] * 50], ids=len
)
@pytest.mark.parametrize("error", [0.05, 0.4])
def test_the_interval_of_macro_f1_covers_the_truth(shares, error):
    rng = np.random.default_rng(0)

    def draw(count):
        gold = rng.choice(len(shares), count, p=shares)
        given = np.where(rng.random(count) < error, rng.choice(len(shares), count, p=shares), gold)
        return macro_f1(gold, given, np.arange(count)).metric

    truth = draw(200_000).value
    assert np.mean([m.low <= truth <= m.high for m in (draw(200) for _ in range(300))]) > 0.9


def test_the_report_names_each_scorer_that_auto_chose(tmp_path):
    golds = ["4", "5", "cat", {"a": 1}, "SELECT a FROM b"]
    rows = [{"question": f"q{n}", "gold": gold, "response": "4"} for n, gold in enumerate(golds)]
    done = audit(tmp_path / "a", rows)
    found = report(tmp_path / "a")
    assert (found["scorer"], found["scorers"]) == ("auto", {"math": 2, "label": 1, "json": 1})
    assert "1 of 5 answers are unscored. Of the rest, 25%" in done.stdout
    assert "Set the scorer to `exact`" in found["warnings"][0]


def test_labels_and_fields_stay_text_on_the_page(tmp_path):
    label = "<img src=x>"
    audit(tmp_path / "a", [{"question": "q", "gold": label, "response": ""}], "--scorer=label")
    audit(tmp_path / "b", [{"question": "q", "gold": {label: 1}, "response": ""}])
    assert report(tmp_path / "a")["confusion"] == {label: {"(no answer)": 1}}
    for name, table in (("a", "confusion"), ("b", "fields")):
        page = (tmp_path / name / "report.html").read_text()
        assert (label in page, "&lt;img" in page.partition(f'id="{table}"')[2][:500]) == (
            False,
            True,
        )


def test_an_audit_of_its_own_lines_keeps_the_scorer_and_a_comparison_needs_the_same(tmp_path):
    rows = [{"question": f"q{n}", "gold": "Cat", "response": "cat"} for n in range(3)]
    audit(tmp_path / "a", rows, "--scorer=exact")
    audit(tmp_path / "b", lines(tmp_path / "a/responses.jsonl"))
    audit(tmp_path / "c", rows)
    assert [report(tmp_path / name)["metrics"]["accuracy"]["value"] for name in "abc"] == [0, 0, 1]
    assert "exact and B by label" in call("compare", "a", "c", "--output=d", code=2).stderr


def test_the_users_scorer_and_metric_need_no_gold_and_serve_a_comparison(tmp_path):
    own = ["--scorer=task.py:has_word", "--metric=task.py:length"]
    audit(tmp_path / "a", WORDS, *own, "--gate=length<=4")
    graded = call("grade", "a.jsonl", own[0]).stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in graded] == ["correct", "wrong"] * 5
    stored = lines(tmp_path / "a/responses.jsonl")
    assert "Give it as --scorer" in audit(tmp_path / "b", stored, code=2).stderr
    audit(tmp_path / "b", [line | {"response": line["word"]} for line in stored], *own)
    call("compare", "a", "b", "--output=c", "--gate=length<0")
    found = report(tmp_path / "c")["metrics"]
    assert (found["accuracy"]["value"], found["length"]["value"]) == (0.5, -1)


@pytest.mark.parametrize(
    ("flag", "code", "message"),
    [
        ("--scorer=task.py:half", 2, "Partial credit belongs in a metric"),
        ("--scorer=task.py:as_text", 1, "task.py, line 9"),
        ("--scorer=task.py:has_wrod", 2, "Did you mean 'has_word'"),
        ("--scorer=absent.py:f", 2, "absent.py does not exist"),
        ("--metric=task.py:accuracy", 2, "built-in metric"),
        ("--scorer=task.py:leaves", 1, "SystemExit"),
        ("--scorer=task.py:lazily", 1, "ZeroDivisionError"),
        ("--scorer=task.py:by_place", 2, "Return a list"),
        ("--metric=task.py:huge", 2, "finite number"),
        ("--metric=length", 2, "file.py:name"),
        ("--gate=length<1", 2, "names no metric"),
        ("--gate=macro_f1>0", 3, "needs the scorer `label`"),
    ],
)
def test_a_faulty_function_is_named(tmp_path, flag, code, message):
    assert message in audit(tmp_path / "a", [WORDS[0] | {"gold": 1}], flag, code=code).stderr


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("crystal", {}, "takes no `scorer`"),
        ("refiner", {}, "takes no `scorer`"),
        ("sft", {"audit": {"rules": "upstream"}}, "grade only math"),
        ("refine", {"grpo": {"rules": "upstream"}}, "grade only math"),
    ],
)
def test_a_scorer_that_would_not_be_used_is_refused(method, keys, message):
    with pytest.raises(InputError, match=message):
        job_of(method, scorer="label", **keys)


@pytest.mark.parametrize(
    ("column", "read"),
    [
        ([0.9, 1, None], [0.9, 1, None]),
        (["97%", "9.5/10", "0,5"], [0.97, 0.95, 0.5]),
        ([1, 9, "50%"], [0.1, 0.9, 0.5]),
        ([1, 5, 90], [0.01, 0.05, 0.9]),
        ([1, 5, 3], "unknown scale"),
        ([0.95, 0.95, 95], "unknown scale"),
        (["high", 1, 1], "line 1, field 'confidence'"),
        ([1, -0.2, 1], "line 2, field 'confidence'"),
    ],
)
def test_a_confidence_column(tmp_path, column, read):
    rows = [
        {"question": f"q{n}", "gold": 1, "response": "1", "confidence": x}
        for n, x in enumerate(column)
    ]
    if isinstance(read, str):
        assert read in audit(tmp_path / "a", rows, code=2).stderr
        rows, read = rows, [None] * 3
    audit(tmp_path / "a", rows, *["--column=confidence="] * (read == [None] * 3))
    audit(tmp_path / "b", lines(tmp_path / "a/responses.jsonl"))
    for name in "ab":
        assert [line["confidence"] for line in lines(tmp_path / name / "responses.jsonl")] == read


def test_a_truncated_column_holds_truth_values(tmp_path):
    written = [0, 1, "0", "1.0", "TRUE", "no", None]
    rows = [{"question": "q", "gold": 1, "response": "1", "truncated": x} for x in written]
    audit(tmp_path / "a", rows)
    found = [line["truncated"] for line in lines(tmp_path / "a/responses.jsonl")]
    assert found == [False, True, False, True, True, False, None]
    assert "field 'truncated'" in audit(tmp_path / "b", [rows[0] | {"truncated": 2}], code=2).stderr


def test_one_scorer_pays_the_reward_and_decides_the_gate(tmp_path):
    rows = [{"question": f"Say {n}.", "word": "" if n % 4 else "?"} for n in range(24)]
    data = jsonl(tmp_path / "rows.jsonl", rows)
    job = [ROOT / "jobs/smoke/grpo.yaml", "--output", "run"]
    job += sets(
        f"data={{train: {data}, eval: {data}}}", "grpo.rewards=accuracy", "grpo.max_steps=2"
    )
    job += sets("audit.metrics=task.py:length", "audit.gates=[length>=0, accuracy>=0.7]")
    job += sets("grpo.soft_punish_cache=0", "grpo.require_signal=false")
    said = refine("run", *job, "--set=scorer=task.py:as_text", cwd=tmp_path, code=2).stderr
    assert "completion[0]['content']" in said
    said = refine("run", *job, "--set=scorer=task.py:has_word", cwd=tmp_path, code=3).stderr
    assert "6 responses have no value" in said
    assert {line["reward"] for line in lines(tmp_path / "run/grpo/metrics.jsonl")} == {1}
    found = report(tmp_path / "run/audit")
    assert (found["scorer"], [gate["passed"] for gate in found["gates"]]) == (
        "task.py:has_word",
        [True, False],
    )
    write_text(tmp_path / "task.py", f"{TASK}\n# Changed.")
    said = refine("run", *job, "--set=scorer=task.py:has_word", cwd=tmp_path, code=2).stderr
    assert "the content of scorer has changed" in said


def test_a_list_is_a_gold_only_for_a_scorer_that_takes_json(tmp_path):
    data = jsonl(
        tmp_path / "rows.jsonl", [{"question": f"q{n}", "gold": ["a", "b"]} for n in range(20)]
    )
    keys = [f"data={{train: {data}}}", "grpo.rewards=accuracy"]
    with pytest.raises(InputError, match="set the scorer to json"):
        check_inputs(load_job(ROOT / "jobs/smoke/grpo.yaml", keys))
    inputs = check_inputs(load_job(ROOT / "jobs/smoke/grpo.yaml", [*keys, "scorer=json"]))
    assert inputs.graded["data.eval"][0].gold == '["a", "b"]'
