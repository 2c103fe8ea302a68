"""Stops, lost machines and a store that goes away. A reward function holds steps at a gate."""

import json
import re
import signal
import time

import psutil
import pytest

from eval.machines import Machines, results
from refine_core.storage.s3 import S3Store
from refine_core.storage.store import FolderStore
from tests.helpers import jsonl, lines, refine, sets
from tests.methods.test_refine_teacher import USUAL, stage_of
from tests.real.minio import SECRET, MinioServer
from tests.real.test_resume import has_checkpoint
from tests.training.tools import REWARDS

pytestmark = pytest.mark.real

JOB = ["jobs/smoke/grpo.yaml", "--stage", "grpo"]
JOB += sets(f"grpo.rewards={REWARDS}:gated", "grpo.max_steps=20", "grpo.learning_rate=3e-3")
JOB += sets("grpo.max_completion_length=8", "checkpoint.every_steps=4")
# One rank sums in another order than two, and in bf16 that is enough to change a sampled token.
JOB += sets("precision=fp32")


class Gates:
    def __init__(self, folder):
        self.folder = folder

    def close(self, *steps):
        for step in steps:
            (self.folder / str(step)).touch()

    def open(self, step):
        (self.folder / str(step)).unlink()

    def holds(self, step, rank=0):
        return (self.folder / f"{step}.rank-{rank}").exists


@pytest.fixture
def gates(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GATES", str(folder := tmp_path_factory.mktemp("gates")))
    return Gates(folder)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The results on two ranks, of one machine and with a folder as output."""
    folder = tmp_path_factory.mktemp("unbroken")
    with Machines(folder, env={"GATES": str(folder)}) as machines:
        assert machines.run(*JOB, "--nproc", 2, "--output", folder / "run") == [0], machines.log()
    return results(FolderStore(folder / "run"))


def resumed_after(machines):
    return int(re.search(r"resuming after step (\d+)", machines.log())[1])


def test_sigterm_then_a_lost_node_then_a_lost_rank(bucket, tmp_path, gates, unbroken):
    store, job = S3Store(bucket.uri("run")), [*JOB, "--output", bucket.uri("run")]
    gates.close(5, 13, 17)
    with Machines(tmp_path, 2) as machines:
        machines.start(*job)
        assert machines.until(gates.holds(5, rank=1))
        with Machines(tmp_path / "rival") as rival:
            assert rival.run(*job) == [2]
            assert "Another run, on" in rival.log()
        machines.runners[1].terminate()
        assert machines.until(
            lambda: any(b"stopping" in store.read(c) for c in store.list(".owners"))
        )
        gates.open(5)
        assert machines.wait() == [143, 143]
        assert json.loads(store.read("run.json"))["stages"]["grpo"]["state"] == "stopped"
        machines.wipe()

        machines.start(*job)
        assert machines.until(lambda: gates.holds(13)() and has_checkpoint(store, "grpo", 8))
        assert resumed_after(machines) == 6
        machines.kill([0])
        assert machines.wait() == [-9, 175]
        assert "Node 0 is gone" in machines.log(1)
        gates.open(13)

        machines.start(*job)
        assert machines.until(gates.holds(17, rank=1))
        psutil.Process(machines.runners[1].pid).children()[0].kill()
        assert machines.wait() == [175, 175]
        assert "(rank 1) was killed" in machines.log()
        gates.open(17)
        assert machines.run(*job) == [0, 0], machines.log()
    assert results(store) == unbroken
    assert not any(SECRET.encode() in store.read(key) for key in store.list(""))


def test_a_save_after_sigterm_may_take_longer_than_torchrun_would_allow(
    minio, bucket, tmp_path, gates
):
    gates.close(2)
    with Machines(tmp_path) as machines:
        machines.start(*JOB, "--output", bucket.uri("run"))
        assert machines.until(gates.holds(2))
        minio.freeze()
        try:
            machines.runners[0].terminate()
            time.sleep(1)
            gates.open(2)
            time.sleep(45)
            assert machines.running
        finally:
            minio.thaw()
        assert machines.wait() == [143]
    step = re.search(r"stopped with step (\d+) saved", machines.log())[1]
    assert has_checkpoint(S3Store(bucket.uri("run")), "grpo", int(step))


def test_the_store_goes_for_a_minute_and_then_for_good(tmp_path, monkeypatch, gates, unbroken):
    gates.close(2, 9)
    with MinioServer(tmp_path) as server, Machines(tmp_path, 2) as machines:
        store = S3Store(server.bucket(monkeypatch).uri("brief"))
        machines.start(*JOB, "--output", store.uri())
        assert machines.until(gates.holds(2))
        server.stop()
        gates.open(2)
        assert machines.until(gates.holds(9)), "training goes on without the store"
        gates.open(9)
        time.sleep(60)
        server.start()
        assert machines.wait() == [0, 0], machines.log()
        assert "answers again" in machines.log()
        assert results(store) == unbroken

        store = S3Store(store.uri().replace("brief", "lasting"))
        monkeypatch.setenv("REFINE_STORE_RETRY_SECONDS", "1")
        gates.close(3, 10)
        machines.start(*JOB, "--output", store.uri())
        assert machines.until(gates.holds(3))
        server.stop()
        gates.open(3)
        machines.until(gates.holds(10))
        time.sleep(5)
        gates.open(10)
        assert machines.wait() == [175, 175], machines.log()
        assert f"The store at {server.url} gave no answer" in machines.log()
        named = [
            re.search(r"holds the checkpoint (\S+step-(\d+))", machines.log(n)) for n in (0, 1)
        ]
        for scratch, found in zip(machines.scratches, named, strict=True):
            assert found[1] in map(str, scratch.rglob("step-*"))
        monkeypatch.delenv("REFINE_STORE_RETRY_SECONDS")
        server.start()
        assert not store.list("grpo/checkpoints")
        assert machines.run(*JOB, "--output", store.uri()) == [0, 0], machines.log()
        assert resumed_after(machines) == int(named[0][2]) > 4
        assert results(store) == unbroken


def test_a_save_that_takes_too_long_falls_back_and_one_rank_resumes_for_two(
    bucket, tmp_path, gates, unbroken
):
    store = S3Store(bucket.uri("run"))
    job = [*JOB, "--output", store.uri(), *sets("checkpoint.grace_seconds=1")]
    gates.close(10)
    with Machines(tmp_path) as machines:
        machines.start(*job, "--nproc", 2)
        assert machines.until(lambda: gates.holds(10)() and has_checkpoint(store, "grpo", 4))
        time.sleep(1)
        workers = psutil.Process(machines.runners[0].pid).children()
        machines.kill(sent=signal.SIGTERM)
        assert machines.wait() == [143]
        assert "was too short to save" in machines.log()
        assert not any(worker.is_running() for worker in workers)
        gates.open(10)
        machines.wipe()
        name = "state/exp_avg-0.safetensors"
        newest = max(key for key in store.list("grpo/checkpoints") if key.endswith(name))
        store.write(newest, store.read(newest)[:-1] + b"!")
        assert machines.run(*job) == [0], machines.log()
        assert f"{store.uri(newest).removesuffix(f'/{name}')}: {name} is missing" in machines.log()
    found, expected = (r["grpo/metrics.jsonl"] for r in (results(store), unbroken))
    for name in ("step", "reward", "grad_norm"):
        assert [m[name] for m in found] == pytest.approx([m[name] for m in expected], rel=1e-3)
    assert found[-1]["eval_reward"] == pytest.approx(expected[-1]["eval_reward"])


def test_a_run_that_slept_through_a_takeover_writes_no_manifest(bucket, tmp_path, gates):
    store = S3Store(bucket.uri("run"))
    gates.close(2)
    with Machines(tmp_path) as machines:
        machines.start(*JOB, "--output", store.uri())
        assert machines.until(gates.holds(2))
        store.write(".owners/2-successor", b"{}")
        before = store.read("run.json")
        gates.open(2)
        assert machines.wait() == [1]
        assert "has taken over" in machines.log()
    assert (store.list("grpo"), store.read("run.json")) == ({}, before)


def test_an_error_on_one_node_is_every_nodes_error(bucket, tmp_path):
    job = [*JOB, "--output", bucket.uri("run"), *sets(f"grpo.rewards={REWARDS}:failing_on_rank_1")]
    with Machines(tmp_path, 2) as machines:
        assert machines.run(*job) == [1, 1]
        for node in (0, 1):
            assert "failing_on_rank_1 failed: ZeroDivisionError" in machines.log(node)
            assert "Traceback" not in machines.log(node)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGTERM])
def test_traces_repeat_only_the_requests_that_were_in_flight(bucket, tmp_path, server, sent):
    rows = jsonl(tmp_path / "p.jsonl", [{"question": f"Q{i}", "gold": 4} for i in range(24)])
    bucket.upload(rows, "p.jsonl")
    job = ["jobs/smoke/refine.yaml", "--stage", "traces"]
    job += sets(f"teacher={{model: m, url: '{server.url}', concurrency: 3}}")
    job += sets(f"data.train={bucket.uri('p.jsonl')}")

    def slowly(request):
        time.sleep(0.03)
        return USUAL[stage_of(request)]

    server.script = slowly
    with Machines(tmp_path, 2) as machines:
        assert machines.run(*job, "--output", bucket.uri("whole")) == [0, 0], machines.log()
        needed = len(server.requests)
        machines.start(*job, "--output", bucket.uri("broken"))
        assert machines.until(lambda: len(server.requests) > needed * 1.5)
        machines.kill(sent=sent)
        assert machines.wait() == [-9 if sent == signal.SIGKILL else 143] * 2
        assert len(server.requests) < 2 * needed
        machines.wipe()
        assert machines.run(*job, "--output", bucket.uri("broken")) == [0, 0], machines.log()
    assert len(server.requests) <= 2 * needed + 3
    assert results(S3Store(bucket.uri("broken"))) == results(S3Store(bucket.uri("whole")))


def test_an_audit_resumes_and_a_stored_run_serves_as_model(bucket, tmp_path):
    store = S3Store(bucket.uri("run"))
    job = ["jobs/smoke/sft.yaml", "--output", store.uri()]
    job += sets(
        "sft.max_steps=2", "audit={max_tokens: 48, samples: 4, temperature: 1, batch_size: 1}"
    )
    job += sets("audit.probes=hints", "audit.max_probed=2")
    with Machines(tmp_path) as machines:
        machines.start(*job)
        assert machines.until(lambda: len(store.list("audit/partial")) > 2)
        machines.runners[0].terminate()
        assert machines.wait() == [143]
        machines.wipe()
        assert machines.run(*job, "--nproc", 2) == [0], machines.log()
        assert re.search(r"\d+ results are stored already", machines.log())
        assert f"Report: {store.uri('audit/report.html')}" in machines.log()
    assert not store.list("audit/partial")
    alone = ["--model", store.uri("sft/model"), "--data", "builtin:arithmetic", "--max-eval", 8]
    alone += ["--samples", 4, "--temperature", 1, "--max-tokens", 48, "--batch-size", 1]
    refine("audit", *alone, "--probe=hints", "--max-probed=2", "--output", tmp_path / "alone")
    assert (tmp_path / "alone/evidence.jsonl").read_bytes() == store.read("audit/evidence.jsonl")
    in_job = map(json.loads, store.read("audit/responses.jsonl").splitlines())
    for own, other in zip(lines(tmp_path / "alone/responses.jsonl"), in_job, strict=True):
        assert own | {"scores": None} == other | {"scores": None}
    refine("run", *job, "--set=audit.gates=accuracy>=0.9", code=3)
    assert b"The gate failed." in store.read("audit/report.html")
    assert refine("ask", store.uri(), "Sum?").stdout
    reuse = sets(f"model={store.uri('sft/model')}")
    assert "would delete s3://" in refine("run", *job, *reuse, "--redo", "sft", code=2).stderr


def test_sigterm_ends_a_run_whose_store_hangs(tmp_path, monkeypatch, gates):
    gates.close(2)
    with MinioServer(tmp_path) as server, Machines(tmp_path) as machines:
        output = server.bucket(monkeypatch).uri("run")
        machines.start(*JOB, "--output", output, *sets("checkpoint.grace_seconds=3"))
        assert machines.until(gates.holds(2))
        server.freeze()
        machines.runners[0].terminate()
        gates.open(2)
        # Well under the three minutes that one request to it could take.
        assert machines.runners[0].wait(60) == 143
        assert "This machine holds the checkpoint" in machines.log()
