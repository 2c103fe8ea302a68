"""The endpoint client, the teacher and the judge against a real `transformers serve`."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from refine_core import grade
from refine_core.config.ranks import reserve_port
from refine_core.data.synthetic.arithmetic import word_problems
from tests.helpers import ROOT, call, jsonl, lines, refine, report, sets

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def served():
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with serving(model) as url:
        yield url, model


@contextmanager
def serving(model):
    port = reserve_port()
    program = Path(sys.executable).with_name("transformers")
    options = f"--host 127.0.0.1 --port {port} --device cpu --dtype float32"
    command = [program, "serve", model, *options.split()]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_an_audit_through_the_server_matches_one_of_the_model_itself(served, tmp_path):
    url, model = served
    same = ["--model", model, "--data", "builtin:arithmetic", "--max-eval", 3]
    same += ["--max-tokens", 6, "--temperature", 0]
    refine("audit", *same, "--endpoint", url, "--output", tmp_path / "served")
    refine("audit", *same, "--output", tmp_path / "local")
    remote, local = (lines(tmp_path / name / "responses.jsonl") for name in ("served", "local"))
    assert [(r["tokens"], r["truncated"]) for r in remote] == [(6, True)] * 3
    # Rounding may tip one close choice of token.
    assert sum(a["response"] == b["response"] for a, b in zip(remote, local, strict=True)) >= 2


@pytest.mark.exhaustive
def test_a_served_teacher_writes_traces_that_are_fit_to_train_on(served, tmp_path):
    url, model = served
    easy = [row for row in word_problems("train", 32, 0) if row["level"] == 1]
    settings = [f"data.train={jsonl(tmp_path / 'easy.jsonl', easy)}", "traces.temperature=0"]
    settings += [f"teacher.url={url}", f"teacher.model={model}"]
    settings += ["traces.block_tokens=200", "traces.max_tokens=256"]
    command = ["run", "jobs/smoke/refine.yaml", "--stage", "traces", "--output", tmp_path]
    done = refine(*command, *(f"--set={setting}" for setting in settings))
    traces = lines(tmp_path / "traces/traces.jsonl")
    kept = [trace for trace in traces if not trace["dropped"]]
    assert f"{len(kept)} of 4 kept" in done.stderr
    grades = [grade(trace["response"], trace["gold"]) for trace in kept]
    assert {(g.verdict, g.well_formed) for g in grades} == {("correct", True)}
    assert [g.confidence for g in grades] == [trace["score"] / 10 for trace in kept]


def test_a_served_judge_is_checked_on_public_labels_and_then_cached(served, data, tmp_path):
    url, model = served
    command = ["check-judge", data / "llmbar_natural/test.jsonl", "--max-eval", 3]
    command += ["--judge", model, "--judge-endpoint", url]
    command += ["--judge-set=temperature=0", "--judge-set=max_tokens=32"]
    refine(*command, "--output", tmp_path / "a")
    found = report(tmp_path / "a")["metrics"]
    assert (found["unparsed_rate"]["n"], found["agreement"]["n"] > 0) == (6, True)
    assert "6 of 6 replies are in the cache" in refine(*command, "--output", tmp_path / "b").stderr


def test_a_server_that_cannot_continue_a_reply_is_probed_in_turns(served, tmp_path):
    url, model = served
    row = {
        "question": "Ann has 3 bags of 4 beads. How many beads in all? Show the steps.",
        "gold": 12,
    }
    command = ["audit", "--model", model, "--endpoint", url, "--data", jsonl(tmp_path / "a", [row])]
    refine(
        *command, "--max-tokens=160", "--temperature=0", "--probe=truncation", "--output", tmp_path
    )
    assert "did not continue a begun reply" in report(tmp_path)["notes"][0]
    assert len(lines(tmp_path / "evidence.jsonl")[0]["answers"]) == 5


@pytest.mark.exhaustive
def test_a_served_generator_is_frozen_and_answers_a_trained_critic(served, tmp_path):
    url, model = served
    # No first try can match this gold, so the oracle asks for a repair.
    row = {"question": "Ann has 3 pens and finds 4. How many now?", "equation": "3 * 77 + 4"}
    held = jsonl(tmp_path / "held.jsonl", [row])
    keys = [f"generator={{model: '{model}', url: '{url}', concurrency: 1}}", f"data.eval={held}"]
    keys += ["critic.max_steps=1", "audit.max_tokens=48", "audit.oracle_rounds=1"]
    refine("run", "jobs/smoke/refiner.yaml", "--output", tmp_path, *sets(*keys))
    assert {path.name for path in tmp_path.glob("*/")} >= {"critic_data", "critic", "audit"}
    assert not (tmp_path / "loop").exists()
    [oracle] = [x for x in lines(tmp_path / "audit/evidence.jsonl") if x["test"] == "oracle"]
    assert [text[:4] for text in oracle["tries"]] == ["#0: "] * 2


def test_check_tells_the_served_model_from_another(served, tmp_path):
    url, model = served
    command = [
        "check",
        ROOT / "jobs/smoke/sft.yaml",
        "--output",
        tmp_path,
        f"--set=judge.url={url}",
    ]
    assert f"serves {model}" in call(*command, f"--set=judge.model={model}").stderr
    assert "Error: judge: " in call(*command, "--set=judge.model=./other", code=2).stderr
