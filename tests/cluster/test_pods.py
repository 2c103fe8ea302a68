"""From an installed platform to a served model, with real pods. The tests run in this order."""

import base64
import json
import re
import time

import pytest
import urllib3
from huggingface_hub import snapshot_download

from refine_core.cluster.controller.limits import Starts
from refine_core.data.synthetic.arithmetic import word_problems
from tests.cluster.conftest import SMALL
from tests.cluster.operator import Operator
from tests.cluster.tools import (
    GRPO,
    PATIENCE,
    SFT,
    ask_prometheus,
    empty_queries,
    eventually,
    following,
    pods,
    status_with,
)
from tests.helpers import ROOT, jsonl, lines, refine, sets
from tests.kube import JOB_CHART, get, kubectl, run

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("platform")]
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KILL_RUNNER = (
    'for p in /proc/[0-9]*; do grep -qa "^run$" -z $p/cmdline && kill -9 ${p#/proc/}; done'
)


def empty_panels(url, board, since, **chosen):
    config = get("configmap", "refine-dashboards")["data"][f"refine-{board}.json"]
    return empty_queries(url, config, since, **chosen)


@pytest.fixture(scope="module")
def pair(platform, tmp_path_factory):
    """A ReFIne run on two pods under DeepSpeed, one of which is deleted in its stage sft."""
    folder, started = tmp_path_factory.mktemp("pair"), time.time()
    sums = [(a, b, a + b) for a in range(10) for b in range(10)]
    rows = [
        {"question": f"What is {a} + {b}?", "answer": c, "solution": f"{a} + {b} = {c}."}
        for a, b, c in sums
    ]
    refine("data", "push", jsonl(folder / "sums.jsonl", rows), "s3://data/")
    flags = ["--set-file", f"job={ROOT}/tests/cluster/refine.yaml", "--set=launcher=job"]
    flags += ["--set=env.OMP_NUM_THREADS=1", "--set-json", f"resources={json.dumps(SMALL)}"]
    run("helm", "install", "pair", JOB_CHART, *flags)
    url = platform.url("prometheus", 9090)
    with following("pair", folder / "log") as wait, following("pair", folder / "node-1", 1):
        wait("[3/5] sft")
        saved = 'refine_checkpoint_step{stage="sft"} > 0'
        eventually(lambda: ask_prometheus(url, "query", query=saved))
        [second] = pods("pair", "batch.kubernetes.io/job-completion-index=1")
        kubectl("delete", "pod", second["metadata"]["name"], "--wait=false")
        assert wait() == 0
    refine("data", "pull", "s3://runs/pair", folder / "run")
    return folder, started


def test_a_job_resumes_and_finishes_after_a_pod_is_deleted(pair):
    folder, _ = pair
    log = (folder / "log").read_text()
    stopped = re.search(r"sft: stopped with step (\d+) saved", log)[1]
    assert f"sft: resuming after step {stopped}\n" in log
    assert [row["step"] for row in lines(folder / "run/sft/metrics.jsonl")] == [*range(1, 241)]
    stages = json.loads((folder / "run/run.json").read_text())["stages"]
    assert [(s["state"], s["starts"]) for s in stages.values()] == [
        ("done", n) for n in (1, 1, 2, 1, 1)
    ]
    assert refine("status", "pair").stdout.startswith("pair: Succeeded\n")
    assert (folder / "node-1").read_text().count("Node 1: joining") >= 2


def test_every_training_and_trust_panel_has_data(platform, pair):
    (folder, started), url = pair, platform.url("prometheus", 9090)
    for board in ("training", "trust"):
        assert empty_panels(url, board, started, run="pair") == []
        assert empty_panels(url, board, started, run="another")

    def last(series):
        own = series.replace("{", '{run="pair", ')
        [found] = ask_prometheus(url, "query", query=f"max(last_over_time({own}[1h]))")
        return float(found["value"][1])

    report = json.loads((folder / "run/audit/report.json").read_text())["metrics"]
    assert last('refine_audit{metric="accuracy", bound="high"}') == report["accuracy"]["high"]
    assert (
        last('refine_reward{split="train"}')
        == lines(folder / "run/grpo/metrics.jsonl")[-1]["reward"]
    )
    assert last('refine_restarts{stage="sft"}') == 1


def test_crystal_runs_on_two_pods_and_fills_its_dashboard(platform, values):
    started, url = time.time(), platform.url("prometheus", 9090)
    settings = sets("ppo.max_steps=24", "deepspeed=zero2")
    job = ROOT / "jobs/smoke/crystal.yaml"
    refine("submit", job, "--name=crystal", "--launcher=job", *settings, *values(nodes=2))
    assert "Its knowledge" in refine("logs", "-f", "crystal").stdout
    assert empty_panels(url, "ppo", started, run="crystal") == []


def test_a_pipeline_runs_and_fills_its_rows_of_the_dashboard(platform, values):
    started, url = time.time(), platform.url("prometheus", 9090)
    job = ROOT / "jobs/smoke/pipeline.yaml"
    refine("submit", job, "--name=recipe", "--launcher=job", *values())
    log = refine("logs", "-f", "recipe").stdout
    assert "] rm.audit\n" in log
    assert "From prefs to rl, accuracy" in log
    assert all("teacher" in query for query in empty_panels(url, "recipes", started, run="recipe"))


def test_the_runs_model_is_served_and_helm_test_passes(platform, pair):
    started = time.time()
    platform.install(inference={"model": "s3://runs/pair/grpo/model", "servedName": "sums"})
    key = base64.b64decode(get("secret", "refine-api-key")["data"]["REFINE_API_KEY"]).decode()
    own = lines(pair[0] / "run/audit/responses.jsonl")[0]
    body = {"model": "sums", "max_tokens": 12, "temperature": 0}
    body["messages"] = [{"role": "user", "content": own["question"]}]
    url = f"{platform.url('inference', 8000)}/v1/chat/completions"
    assert urllib3.request("POST", url, json=body, timeout=PATIENCE).status == 401
    headers = {"Authorization": f"Bearer {key}"}
    reply = urllib3.request("POST", url, json=body, headers=headers, timeout=PATIENCE)
    assert reply.json()["choices"][0]["message"]["content"] == own["response"][:12]
    checked = run("helm", "test", "refine", "--logs", f"--timeout={PATIENCE}s")
    assert "ok      http://refine-inference:8000/v1" in checked
    prometheus = platform.url("prometheus", 9090)
    # The other panels need vLLM.
    eventually(
        lambda: all("vllm:" in q for q in empty_panels(prometheus, "serving", started, server=".+"))
    )


def test_a_job_waits_for_its_teacher_and_reaches_it_by_name_and_key(platform, values, tmp_path):
    model = snapshot_download(TEACHER, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    refine("data", "push", model, "s3://data/teacher")
    easy = jsonl(
        tmp_path / "easy.jsonl", [r for r in word_problems("train", 32, 0) if r["level"] == 1]
    )
    settings = [
        f"data.train={easy}",
        "teacher.url=http://refine-teacher:8000/v1",
        "teacher.model=smol",
    ]
    settings += ["traces.temperature=0", "traces.block_tokens=200", "traces.max_tokens=256"]
    job = ROOT / "jobs/smoke/refine.yaml"
    refine("submit", job, "--name=taught", "--launcher=job", *sets(*settings), *values())
    with following("taught", tmp_path / "log") as wait:
        status_with("taught", "Running", "for http://refine-teacher:8000/v1 to answer")
        platform.install(teacher={"model": "s3://data/teacher", "servedName": "smol"})
        assert wait() == 0
    assert re.search(r"traces: [1-4] of 4 kept", (tmp_path / "log").read_text())
    assert len(pods("taught")) == 1
    platform.install()


def test_an_audit_calls_the_judge_and_its_failed_gate_is_not_retried(platform, values, tmp_path):
    model = snapshot_download(TEACHER, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    refine("data", "push", model, "s3://data/teacher")
    platform.install(judge={"model": "s3://data/teacher", "servedName": "smol"})
    judge = (
        "judge={url: 'http://refine-judge:8000/v1', model: smol, max_tokens: 32, temperature: 0}"
    )
    settings = sets(judge, "audit.max_probed=2", "audit.gates=accuracy>=0.9")
    wrong = sets(judge.replace("model: smol", "model: small"))
    refine("submit", SFT, "--name=misnamed", "--launcher=job", *wrong, *values())
    said = refine("logs", "-f", "misnamed", code=2)
    assert "does not serve 'small'. Did you mean 'smol'" in said.stderr
    assert "sft steps" not in said.stdout
    refine("submit", SFT, "--name=judged", "--launcher=job", *settings, *values(nodes=2))
    assert "The gate accuracy>=0.9 failed" in refine("logs", "-f", "judged", code=3).stderr
    assert "ended with code 3" in status_with("judged", "Failed")
    assert len(pods("judged")) <= 2
    assert (
        kubectl("logs", "deployment/refine-judge").count('/v1/chat/completions HTTP/1.1" 200') == 4
    )
    refine("data", "pull", "s3://runs/judged", tmp_path / "run")
    stages = json.loads((tmp_path / "run/run.json").read_text())["stages"]
    assert [(stage["state"], stage["starts"]) for stage in stages.values()] == [("done", 1)] * 2
    assert (tmp_path / "run/sft/model/config.json").exists()
    found = json.loads((tmp_path / "run/audit/report.json").read_text())
    assert (found["judge"], found["metrics"]["readability_unparsed_rate"]["n"]) == ("smol", 2)
    assert len([*(tmp_path / "run/judge-cache").iterdir()]) == 4
    platform.install()


def test_a_pytorchjobs_own_templates_run_lose_a_pod_and_resume_after_a_cancel(values, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import time\ndef slow(completions, **_):\n    time.sleep(0.5)\n"
        "    return [len(set(c[0]['content'])) for c in completions]\n"
    )
    settings = sets("grpo.rewards=mine.py:slow", "grpo.max_steps=40", "checkpoint.every_steps=2")
    command = ["submit", GRPO, "--name=torch", *settings, *values(nodes=2)]
    refine(*command, cwd=tmp_path)
    status_with("torch", "Waiting", "training operator is not installed, or not running")
    with Operator():
        with following("torch", tmp_path / "first") as wait:
            eventually(lambda: Starts.of(get("pytorchjobs")["items"][0]).since)  # It has saved.
            assert re.search(
                r"node 1 +torch-\w+-worker-1 +Running", status_with("torch", "Running")
            )
            [worker] = pods("torch", "training.kubeflow.org/replica-index=1")
            # With no time to save or to say goodbye, as when its node fails.
            kubectl("exec", worker["metadata"]["name"], "--", "sh", "-c", KILL_RUNNER, ok=None)
            wait("Node 1 is gone")
            wait("grpo: resuming after step")
            refine("cancel", "torch")
        assert pods("torch") == []
        assert "grpo: will resume" in refine(*command, cwd=tmp_path).stderr
        with following("torch", tmp_path / "second") as wait:
            assert wait("grpo: resuming after step") is None
            assert wait() == 0
    refine("data", "pull", "s3://runs/torch/grpo/metrics.jsonl", tmp_path)
    assert [row["step"] for row in lines(tmp_path / "metrics.jsonl")] == [*range(1, 41)]


def test_a_trainjobs_own_job_runs_as_jobset_would_make_it(values, tmp_path):
    refine("submit", SFT, "--name=set", "--launcher=trainjob", *values(nodes=2))
    with Operator(), following("set", tmp_path / "node-1", 1) as wait:
        wait("sft: running")
        assert "Report: s3://runs/set/audit/report.html" in refine("logs", "-f", "set").stdout


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [("1 / 0", 1, "ZeroDivisionError"), ("[]", 2, "Return a list with one finite number")],
)
def test_a_failure_ends_the_job_at_once(values, tmp_path, body, code, message):
    (tmp_path / "bad.py").write_text(f"def bad(**_): return {body}\n")
    command = ["submit", GRPO, "--name", name := f"bad-{code}", "--set=grpo.rewards=bad.py:bad"]
    assert message in refine(*command, code=2, cwd=tmp_path).stderr
    refine(*command, "--no-check-data", "--launcher=job", *values(nodes=code), cwd=tmp_path)
    assert message in refine("logs", "-f", name, code=code).stderr
    assert f"ended with code {code}" in status_with(name, "Failed")
    assert len(pods(name)) <= code


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"gpusPerNode": 16}, "No GPU is free: it needs 16 of nvidia.com/gpu"),
        (
            {"image": {"name": "absent", "pullPolicy": "Never"}},
            "was not found, or may not be pulled",
        ),
        ({"hubTokenSecret": "absent"}, 'secret "absent" not found'),
        ({"securityContext": {"capabilities": None}}, "Its pods cannot be made"),
        ({"resources": SMALL | {"limits": {"memory": "250Mi"}}}, "ran out of memory"),
    ],
)
def test_status_says_what_is_wrong(values, more, message):
    refine("submit", GRPO, "--name=stuck", "--launcher=job", "--no-check-data", *values(**more))
    try:
        assert message in status_with("stuck", "Waiting|Restarting|Failed", message)
    finally:
        refine("cancel", "stuck")


def test_the_data_outlives_the_platform(platform, pair, tmp_path):
    run("helm", "uninstall", "refine", "--wait", f"--timeout={PATIENCE}s")
    platform.install()
    refine("data", "pull", "s3://runs/pair/run.json", tmp_path)
    assert (tmp_path / "run.json").read_text() == (pair[0] / "run/run.json").read_text()
