import json
import subprocess
import sys
import threading

import pytest

import refine_core
from tests.helpers import POWER_TOWER, REFINE, jsonl, lines, refine, trace
from tests.scripted_server import reply

ROWS = [
    {"question": "q", "gold": "4", "response": trace(), "level": 10},
    {"question": "<script>alert(1)</script>", "gold": "4", "response": "<img src=x> 5", "level": 2},
    {"id": "x", "question": "q", "gold": "4", "response": "", "level": 2},
]


@pytest.fixture
def responses(tmp_path):
    return jsonl(tmp_path / "responses.jsonl", ROWS)


def report(folder):
    return json.loads((folder / "report.json").read_text())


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
    assert "<script" not in page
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
