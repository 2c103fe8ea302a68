"""Other tools' logs, in the shapes of lm-eval 0.4, inspect_ai 0.3 and OpenAI's batch API."""

import io
import json
import sys

import pytest

from refine_core.config import limits
from tests.data.test_kinds import SYSTEM, USER, convert
from tests.helpers import call, jsonl, report

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

ASKED = {"question": "2+2?", "gold": "4"}


def harness(**changes):
    return {
        "doc_id": 0,
        "doc": {"question": "2+2?", "answer": "So.\n#### 4", "level": 1},
        "target": "So.\n#### 4",
        "arguments": {"gen_args_0": {"arg_0": "Q: 1+1? A: 2\nQ: 2+2? A:", "arg_1": {}}},
        "resps": [[" 4"]],
        "filtered_resps": ["[invalid]"],
        "filter": "strict",
    } | changes


def sample(content="4", stop="stop", **changes):
    choice = {"message": {"role": "assistant", "content": content}, "stop_reason": stop}
    output = {"choices": [choice], "usage": {"output_tokens": 3}}
    own = {"id": "a", "epoch": 1, "input": "2+2?", "target": "4", "output": output}
    return own | {"metadata": {"level": 1, "input": "x"}, "scores": {}, "events": []} | changes


def log(*samples, status="success"):
    head = {"version": 2, "status": status, "eval": {"task": "sums"}}
    return head | {"samples": samples, "reductions": [{"scorer": "match"}]}


def archive(*samples, status="success"):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as own:
        own.writestr("_journal/start.json", "{}")
        for number, each in enumerate(samples):
            own.writestr(f"samples/{number}_epoch_1.json", json.dumps(each))
        own.writestr("header.json", json.dumps({"version": 2, "status": status}))
    return out.getvalue()


def batch(*texts, **changes):
    choices = [{"message": {"content": text}, "finish_reason": "length"} for text in texts]
    body = {"choices": choices, "usage": {"completion_tokens": 3}}
    own = {"id": "req", "custom_id": "a", "response": {"status_code": 200, "body": body}}
    return own | {"error": None, "question": "2+2?", "answer": 4} | changes


CUT = {"id": "a", **ASKED, "response": "4", "tokens": 3, "truncated": True}
OUTPUT = [
    {"type": "reasoning"},
    {"type": "message", "content": [{"type": "output_text", "text": "4"}]},
]
LOGS = {
    "each filter once": (
        [harness(), harness(filter="loose")],
        [{"id": 0, **ASKED, "response": "4"}],
    ),
    "repeats": (
        [harness(resps=[["4", "5"]], target="We get \\boxed{4}.")],
        [{"id": 0, **ASKED, "response": text} for text in "45"],
    ),
    "a question in parts": (
        [harness(doc={"question": "2+2?", "context": "Base ten."}, target="['4']")],
        [{"id": 0, "question": "Q: 1+1? A: 2\nQ: 2+2? A:", "gold": "4", "response": "4"}],
    ),
    "a batch": ([batch("4")], [CUT]),
    "a batch with n=2": (
        [batch("4", None)],
        [{"id": "a", **ASKED, "response": text, "truncated": True} for text in ("4", "")],
    ),
    "a batch of the Responses API": (
        [batch(response={"body": {"status": "completed", "output": OUTPUT}})],
        [{"id": "a", **ASKED, "response": "4", "truncated": False}],
    ),
    "a custom_id in no batch": (
        [ASKED | {"custom_id": "a", "response": None}],
        [{"id": 1, **ASKED, "response": ""}],
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_in_lines(tmp_path, name):
    rows, records = LOGS[name]
    assert convert(jsonl(tmp_path / "a.jsonl", rows), "responses") == records


def test_a_folder_of_logs_keeps_their_ids_apart(tmp_path):
    jsonl(tmp_path / "a.jsonl", [harness()])
    jsonl(tmp_path / "b.jsonl", [harness(doc={"question": "1+3?"})])
    graded = map(json.loads, call("grade", tmp_path).stdout.splitlines())
    assert [line["id"] for line in graded] == ["a.jsonl/0", "b.jsonl/0"]


FORMS = {
    "a.json": lambda *samples, **how: json.dumps(log(*samples, **how), indent=2).encode(),
    "a.eval": archive,
}


@pytest.mark.parametrize("name", [*FORMS, "sorted.json"])
def test_an_inspect_log(tmp_path, name):
    parts = [{"type": "reasoning", "reasoning": "Hm."}, {"type": "text", "text": "4"}]
    write = FORMS.get(name) or (lambda *own: json.dumps(log(*own), sort_keys=True).encode())
    (path := tmp_path / name).write_bytes(
        write(
            sample(parts, "max_tokens", input=[SYSTEM, USER], target=["4"]),
            sample("ANSWER: B", id="b", choices=["3", "4"], target="B"),
        )
    )
    first, second = convert(path, "responses")
    assert first == CUT | {"reasoning": "Hm.", "system": SYSTEM["content"]}
    assert (second["question"], second["gold"]) == ("2+2?\n(A) 3\n(B) 4", "B")
    assert "inspect_ai" in call("data", "inspect", path).stdout


@pytest.mark.parametrize("name", FORMS)
def test_epochs_are_samples_and_a_log_may_be_longer_than_a_row(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "ROW_CHARACTERS", 2000)
    epochs = [sample(text, epoch=n) for n, text in enumerate("4445" * 3)]
    (path := tmp_path / name).write_bytes(FORMS[name](*epochs))
    call("audit", "--responses", path, "--output", tmp_path / "out", "--group-by", "level")
    found = report(tmp_path / "out")
    assert (found["problems"], found["metrics"]["accuracy"]["value"]) == (1, 0.75)


@pytest.mark.parametrize("name", FORMS)
def test_what_an_inspect_log_lacks_is_a_bad_row(tmp_path, name):
    content = FORMS[name](sample(), sample(error={"message": "timed out"}), status="cancelled")
    (path := tmp_path / name).write_bytes(content)
    said = call("grade", path, code=2).stderr
    assert "status is 'cancelled'" in said
    assert "failed, with 'timed out'" in said
    assert "2 of 3 rows are bad" in call("grade", path, "--skip-bad-rows").stderr
    path.write_bytes(content[:-40])
    assert name in call("grade", path, "--skip-bad-rows", code=2).stderr


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (harness(resps=[[["-1.5", "False"]], [["-0.2", "True"]]]), "log-likelihoods"),
        (harness(doc={"prompt": "No commas.", "instruction_id_list": []}, target="0"), "empty"),
        (harness(doc=None), "not a whole entry"),
        (batch(response=None, error={"code": "batch_expired"}), "batch_expired"),
        (batch(response={"status_code": 500, "body": {"error": {"message": "down"}}}), "down"),
        (batch("4", input="Base ten."), "--ignore-column input"),
    ],
)
def test_an_entry_without_a_response_is_never_a_wrong_answer(tmp_path, row, cause):
    said = call("grade", jsonl(tmp_path / "a.jsonl", [row]), code=2).stderr
    assert "a.jsonl, line 1" in said
    assert cause in said
