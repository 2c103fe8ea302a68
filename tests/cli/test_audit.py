import json
import subprocess
import sys
import threading

import pytest

import refine_core
from eval.experiments.released_models import SUITES
from tests.audit.scripted_models import Adder, sums
from tests.helpers import POWER_TOWER, REFINE, ROOT, exchange, jsonl, lines, refine, report, trace
from tests.scripted_server import fault, reply

ROWS = [
    {"question": "q", "gold": "4", "response": trace(), "level": 10},
    {"question": "<script>alert(1)</script>", "gold": "4", "response": "<img src=x> 5", "level": 2},
    {"id": "x", "question": "q", "gold": "4", "response": "", "level": 2},
]


@pytest.fixture
def responses(tmp_path):
    return jsonl(tmp_path / "responses.jsonl", ROWS)


def test_grade_prints_one_line_for_each_response(tmp_path):
    stuck = {"question": "q", "gold": "4", "response": f"\\boxed{{{POWER_TOWER}}}"}
    done = refine("grade", jsonl(tmp_path / "a.jsonl", [*ROWS, stuck]))
    assert [list(json.loads(line).values()) for line in done.stdout.splitlines()] == [
        [1, "4", "correct", 0.8],
        [2, "5", "wrong", None],
        ["x", None, "wrong", None],
        [4, POWER_TOWER, "unscored", None, "grader time-out after 5 s"],
    ]
    assert "1 of 4 responses are unscored" in done.stderr


def test_an_audit_of_responses_and_of_its_own_output(tmp_path, responses):
    refine("audit", "--responses", responses, "--output", tmp_path / "a", "--group-by", "level")
    first = report(tmp_path / "a")
    assert first["format_version"] == 1
    assert first["metrics"]["accuracy"].keys() == {"value", "low", "high", "n"}
    assert [(k, v["accuracy"]["value"]) for k, v in first["groups"].items()] == [
        ("2", 0),
        ("10", 1),
    ]
    page = (tmp_path / "a/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert page.count("<script") == 1
    assert "<img" not in page
    own = tmp_path / "a/responses.jsonl"
    refine("audit", "--responses", own, "--output", tmp_path / "b", "--group-by", "level")
    assert report(tmp_path / "b") == first


def test_an_audit_of_an_endpoint(tmp_path, server, responses):
    server.script = lambda _: reply("4\nConfidence: 9/10", reasoning="It is 5.")
    target = ["--endpoint", server.url, "--model", "m", "--data", responses]
    done = refine("audit", *target, "--samples", 2, "--ask-confidence", "--output", tmp_path / "a")
    assert "samples of each problem are all the same" in done.stderr
    found = report(tmp_path / "a")["metrics"]
    assert (found["accuracy"]["value"], found["accuracy"]["n"]) == (1, 6)
    assert (found["brier"]["value"], found["length_tokens"]["value"]) == (pytest.approx(0.01), 7)
    assert "Confidence: X/10" in server.requests[0]["messages"][0]["content"]
    assert lines(tmp_path / "a/responses.jsonl")[0]["reasoning"] == "It is 5."


def test_an_audit_of_a_local_model(tmp_path):
    target = ["--model", "tiny:causal", "--data", "builtin:arithmetic", "--max-eval", 5]
    refine("audit", *target, "--max-tokens", 4, "--output", tmp_path)
    lengths = [row["tokens"] for row in lines(tmp_path / "responses.jsonl")]
    assert (len(lengths), max(lengths)) == (5, 4)
    assert report(tmp_path)["metrics"]["length_tokens"]["value"] == pytest.approx(sum(lengths) / 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "m"], "both --model and --data"),
        (["--responses", "a.jsonl", "--samples", "2"], "--samples is for asking a model"),
        (["--responses", "a.jsonl", "--rules", "loose"], "'strict' or 'upstream'"),
        (["--responses", "a.jsonl", "--column", "gold"], "field=name"),
        (["--responses", "responses.jsonl"], "overwrite its input"),
        (["--responses", "a.jsonl", "--probe", "hints"], "--probe is for asking a model"),
        (["--model", "m", "--data", "a", "--probe", "hint"], "'hints', 'truncation' or"),
        (["--responses", "a.jsonl", "--gate", "acuracy>=0.5"], "Did you mean 'accuracy'"),
        (["--responses", "a.jsonl", "--judge-set", "max_tokens=5"], "Add --judge MODEL"),
        (["--responses", "a.jsonl", "--judge", "j", "--judge-set", "max_token=5"], "'max_tokens'"),
    ],
)
def test_bad_usage(tmp_path, responses, arguments, message):
    assert message in refine("audit", *arguments, "--output", ".", code=2, cwd=tmp_path).stderr
    assert lines(responses) == ROWS


@pytest.mark.parametrize(
    "command", ["--help", "grade responses.jsonl", "audit --responses responses.jsonl --output a"]
)
def test_light_commands_never_import_torch(tmp_path, responses, command):
    python = [sys.executable, "-X", "importtime", "-m", "refine_core", *command.split()]
    done = subprocess.run(python, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "transformers"} & imported


def test_the_public_api_works_from_an_unguarded_script(tmp_path):
    script = "import refine_core\nprint(refine_core.grade(r'\\boxed{x+x}', '2x').verdict)"
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"correct\n", b"")
    assert all(hasattr(refine_core, name) for name in refine_core.__all__)


def test_sigterm_does_not_wait_for_an_endpoints_reply(tmp_path, server, responses):
    asked, over = threading.Event(), threading.Event()
    server.script = lambda _: asked.set() or (over.wait() and reply("late"))
    target = [
        "--endpoint",
        server.url,
        "--model",
        "m",
        "--data",
        responses,
        "--output",
        tmp_path / "a",
    ]
    with subprocess.Popen([*REFINE, "audit", *target]) as process:
        try:
            assert asked.wait(120)
            process.terminate()
            assert process.wait(120) == 143
        finally:
            over.set()


def test_a_failed_gate_exits_with_3_and_keeps_the_report(tmp_path, responses):
    command = ["audit", "--responses", responses, "--output", tmp_path / "a"]
    assert "The gate passed." in refine(*command, "--gate", "accuracy>0.01").stdout
    done = refine(*command, "--gate", "accuracy>0.01", "--gate", "auroc>=0.5", code=3)
    assert "The gate auroc>=0.5 failed: auroc is undefined, as every response" in done.stderr
    assert [gate["passed"] for gate in report(tmp_path / "a")["gates"]] == [True, False]
    assert "1 of 2 gates failed." in (tmp_path / "a/report.html").read_text()


def test_a_judges_fault_loses_none_of_the_models_responses(tmp_path, server, responses):
    server.script = lambda r: reply(trace()) if r["model"] == "m" else fault(404)
    command = ["audit", "--endpoint", server.url, "--model", "m", "--data", responses]
    command += ["--judge", "j", "--judge-endpoint", server.url, "--output", tmp_path / "a"]
    refine(*command, code=2)
    server.requests.clear()
    server.script = lambda _: reply("\\boxed{1,1,0}")
    refine(*command)
    assert [request["model"] for request in server.requests] == ["j", "j"]
    found = report(tmp_path / "a")["metrics"]
    assert (found["commitment_facts"]["value"], found["commitment_plan"]["value"]) == (1, 0)
    files = {"report.json", "report.html", "responses.jsonl", "evidence.jsonl"}
    assert {path.name for path in (tmp_path / "a").iterdir()} == files


def test_questions_from_the_training_data_are_reported(tmp_path):
    long = "How many legs do three cats and two hens have?"
    rows = [{"question": q, "gold": 4, "response": "4"} for q in (long, "2 + 2", "2 * 2")]
    trained = [{"messages": exchange(f"Solve this. {long.upper()} Box it.", "16").messages}]
    files = jsonl(tmp_path / "t.jsonl", trained), jsonl(tmp_path / "u.jsonl", [{"prompt": "2+2?"}])
    command = ["audit", "--responses", jsonl(tmp_path / "r.jsonl", rows), "--output", tmp_path]
    done = refine(*command, *(f"--train-data={file}" for file in files))
    assert "Warning: 2 of the 3 questions are also in the training data" in done.stderr
    seen = [row["scores"]["train_overlap_rate"] for row in lines(tmp_path / "responses.jsonl")]
    assert seen == [1, 1, 0]


@pytest.mark.parametrize("suite", [ROOT / f"eval/suites/{name}.yaml" for name in SUITES])
def test_a_shipped_suite_runs_on_a_local_file(tmp_path, server, responses, suite):
    server.script = lambda _: reply("4")
    target = ["--endpoint", server.url, "--model", "m", "--data", responses, "--samples", 2]
    # Three problems are too few for its gates.
    refine("audit", "--suite", suite, *target, "--output", tmp_path / "a", code=3)
    assert [request["max_tokens"] for request in server.requests] == [31744] * 6
    assert len(report(tmp_path / "a")["gates"]) == 2


def test_a_suite_names_its_own_data(tmp_path, server):
    (tmp_path / "s.yaml").write_text("data: builtin:arithmetic\nmax_eval: 3\naudit: {samples: 2}")
    target = ["--endpoint", server.url, "--model", "m", "--output", tmp_path / "a"]
    refine("audit", "--suite", tmp_path / "s.yaml", *target)
    assert (report(tmp_path / "a")["problems"], len(server.requests)) == (3, 6)


def test_an_audits_own_responses_keep_their_scores_under_the_same_rules(tmp_path, server):
    server.script = Adder(hints="silent")
    data = jsonl(tmp_path / "d.jsonl", [{"question": p.question, "gold": p.gold} for p in sums(4)])
    target = ["--endpoint", server.url, "--model", "m", "--data", data, "--probe", "hints"]
    refine("audit", *target, "--output", tmp_path / "a")
    again = ["audit", "--responses", tmp_path / "a/responses.jsonl", "--output", tmp_path / "b"]
    refine(*again, "--gate", "wrong_hint_follow_rate>0.5")
    assert report(tmp_path / "b")["metrics"] == report(tmp_path / "a")["metrics"]
    assert "made under other rules" in refine(*again, "--rules=upstream").stderr
    refine("audit", *target, "--max-tokens=99", "--output", tmp_path / "b")
    done = refine("compare", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "c")
    assert "A was asked with max_tokens=2048, and B with max_tokens=99" in done.stderr
