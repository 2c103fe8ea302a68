"""The endpoint client and the teacher against a real `transformers serve`."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from refine_core import grade
from tests.helpers import REFINE, ROOT, lines, refine

pytestmark = pytest.mark.real
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served():
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    command = [
        program,
        "serve",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--device",
        "cpu",
    ]
    with subprocess.Popen(command) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1", model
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


def test_the_teacher_stage_accounts_for_every_problem(served, tmp_path):
    url, model = served
    settings = [f"teacher.url={url}", f"teacher.model={model}", "traces.problems=4"]
    settings += ["traces.temperature=0", "traces.block_tokens=200", "traces.max_tokens=300"]
    command = [*REFINE, "run", "jobs/smoke/refine.yaml", "--stage", "traces", "--output", tmp_path]
    done = subprocess.run(
        [*command, *(f"--set={s}" for s in settings)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    traces = lines(tmp_path / "traces/traces.jsonl")
    kept = [trace for trace in traces if not trace["dropped"]]
    assert len(traces) == 4
    assert any("</facts>" in trace["response"] for trace in traces)
    assert all(grade(t["response"], t["gold"]).verdict == "correct" for t in kept)
    # So small a teacher may get none through, which must then be a clear failure.
    state = json.loads((tmp_path / "run.json").read_text())["stages"]["traces"]["state"]
    assert (done.returncode, state) == ((0, "done") if kept else (1, "failed")), done.stderr
    assert f"{len(kept)} of 4 kept" in done.stderr
