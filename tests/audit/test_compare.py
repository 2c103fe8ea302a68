import json
import random

import pytest

from refine_core import InputError, Response, audit_responses
from tests.helpers import jsonl, lines, refine, report
from tests.scripted_server import reply


def audited(folder, right, order=range(100), style=""):
    """Ids are row numbers, so they say nothing across two orders."""
    rows = [
        Response(row, f"Question {n}", "4", f"{style}{4 if n in right else 5}\nConfidence: 6/10")
        for row, n in enumerate(order)
    ]
    audit_responses(rows, output=folder)
    return folder


def test_differences_are_paired_by_question_and_name_what_changed(tmp_path):
    a = audited(tmp_path / "a", range(50))
    b = audited(tmp_path / "b", range(1, 62), random.Random(0).sample(range(100), 100))
    gates = ["--gate", "accuracy>0", "--gate", "brier<=0.01", "--gate", "broken_rate<0.1"]
    done = refine("compare", a, b, "--output", tmp_path / "c", *gates)
    assert "B is more accurate than A: +11.0 points" in done.stdout
    assert "B fixes 12 and breaks 1." in done.stdout
    found = report(tmp_path / "c")
    # Apart, the two intervals overlap.
    assert report(a)["metrics"]["accuracy"]["high"] > report(b)["metrics"]["accuracy"]["low"]
    assert (found["format_version"], found["metrics"]["accuracy"]["n"]) == (1, 100)
    assert found["baselines"]["A"]["accuracy"] == pytest.approx(report(a)["metrics"]["accuracy"])
    assert found["metrics"]["mistake_effect"]["reason"].endswith("the probe `mistakes`")
    changes = [(row["change"], row["question"]) for row in lines(tmp_path / "c/changes.jsonl")]
    assert changes[0] == ("broken", "Question 0")
    assert sorted(changes[1:]) == [("fixed", f"Question {n}") for n in range(50, 62)]
    done = refine("compare", b, a, "--output", tmp_path / "c", "--gate", "accuracy>=-0.02", code=3)
    assert "B is less accurate than A: -11.0 points" in done.stdout


def test_a_differences_interval_stays_within_what_is_possible(tmp_path):
    a, b = audited(tmp_path / "a", [0], range(2)), audited(tmp_path / "b", [1], range(2))
    refine("compare", a, b, "--output", tmp_path / "c")
    assert report(tmp_path / "c")["metrics"]["accuracy"] == {
        "value": 0,
        "low": -1,
        "high": 1,
        "n": 2,
    }


def test_only_shared_problems_count_and_the_rest_is_told(tmp_path):
    a, b = audited(tmp_path / "a", range(50)), audited(tmp_path / "b", range(50), range(40, 70))
    done = refine("compare", a, b, "--output", tmp_path / "c")
    assert "70 of the 100 problems of A are not in the other audit" in done.stderr
    assert "no clear difference" in done.stdout
    found = report(tmp_path / "c")["metrics"]["accuracy"]
    assert (found["value"], found["n"], found["low"] < 0 < found["high"]) == (0, 30, True)


@pytest.mark.parametrize(
    ("script", "margin", "score", "flips", "said"),
    [
        (lambda _: 1, 0, 3, 1, "no clear winner"),
        (
            lambda text: 1 if "<first_response>\nTidy" in text else 4,
            1,
            1.5,
            0,
            "B is more readable",
        ),
    ],
)
def test_readability_is_judged_in_both_orders_once(
    tmp_path, server, script, margin, score, flips, said
):
    server.script = lambda request: reply(f"\\boxed{{{script(request['messages'][0]['content'])}}}")
    a, b = audited(tmp_path / "a", []), audited(tmp_path / "b", [], style="Tidy: ")
    judge = ["--judge", "j", "--judge-endpoint", server.url, "--max-probed", 20]
    for output in ("c", "d"):
        assert said in refine("compare", a, b, *judge, "--output", tmp_path / output).stdout
        assert len(server.requests) == 40
    found = report(tmp_path / "c")["metrics"]
    names = ("margin", "score", "flip_rate", "slight_win_rate", "tie_rate")
    assert [found[f"readability_{n}"]["value"] for n in names] == [
        margin,
        score,
        flips,
        margin,
        flips,
    ]
    assert report(tmp_path / "d") == report(tmp_path / "c")


def test_upstream_rules_let_a_judge_that_picks_the_first_find_clear_wins(tmp_path, server):
    server.script = lambda _: reply("\\boxed{1}")
    for name in "ab":
        file = jsonl(tmp_path / "r.jsonl", [{"question": "q", "gold": 4, "response": name}])
        refine("audit", "--responses", file, "--rules=upstream", "--output", tmp_path / name)
    judge = ["--judge", "j", "--judge-endpoint", server.url]
    refine("compare", tmp_path / "a", tmp_path / "b", *judge, "--output", tmp_path / "c")
    assert report(tmp_path / "c")["metrics"]["readability_clear_win_rate"]["value"] == 1


def edit(path, change):
    path.write_text(change(path.read_text()))


def with_key(**keys):
    return lambda b: edit(b / "report.json", lambda text: json.dumps(json.loads(text) | keys))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: (b / "report.json").unlink(), "has no report.json"),
        (lambda b: audited(b, [], range(200, 210)), "share no question"),
        (lambda b: edit(b / "responses.jsonl", lambda t: t[:-30]), "line 100 is damaged"),
        (lambda b: edit(b / "responses.jsonl", lambda t: t.partition("\n")[2]), "has 99 responses"),
        (with_key(rules="upstream"), "B by the upstream ones"),
        (with_key(kind="judge"), "holds a judge report"),
        (with_key(metrics=[]), "missing or damaged"),
        (with_key(format_version=2), "newer Refine"),
    ],
)
def test_bad_audits(tmp_path, spoil, message):
    a, b = audited(tmp_path / "a", []), audited(tmp_path / "b", [])
    spoil(b)
    assert message in refine("compare", a, b, "--output", tmp_path / "c", code=2).stderr


def test_a_comparison_does_not_overwrite_an_audit(tmp_path):
    a, b = audited(tmp_path / "a", []), audited(tmp_path / "run/audit", [])
    assert "overwrite its input" in refine("compare", a, b.parent, "--output", b, code=2).stderr
    assert report(b)["kind"] == "audit"


def test_no_report_overwrites_what_is_not_an_earlier_one_of_its_kind(tmp_path):
    a, b = audited(tmp_path / "a", []), audited(tmp_path / "run/audit", [])
    other = audited(tmp_path / "other", [])
    assert "earlier comparison" in refine("compare", a, b, "--output", other, code=2).stderr
    (tmp_path / "run/run.json").touch()
    (tmp_path / "evidence.jsonl").write_text("mine")
    for output, message in ((b, "belongs to a run"), (b.parent, "belongs"), (tmp_path, "Move it")):
        with pytest.raises(InputError, match=message):
            audited(output, [])
    assert (tmp_path / "evidence.jsonl").read_text() == "mine"


def test_coverage_is_not_compared_across_thresholds(tmp_path):
    for name, wrong in (("a", 0), ("b", 30)):
        cases = [(9, 4)] * 100 + [(5, 5)] * wrong + [(5, 4)] * (100 - wrong)
        rows = [
            Response(n, f"q{n}", "4", f"{x} Confidence: {p}/10") for n, (p, x) in enumerate(cases)
        ]
        audit_responses(rows, output=tmp_path / name)
    refine("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "c")
    found = report(tmp_path / "c")
    assert [side["safe_coverage"]["value"] for side in found["baselines"].values()] == [1, 0.5]
    assert found["metrics"]["safe_coverage"]["reason"] == "A and B have different thresholds"
