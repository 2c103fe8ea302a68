"""A run that is killed, and loses every local file, ends as if nothing had happened."""

import re
from functools import partial

import pytest

from eval.machines import Machines, results
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import sets
from tests.training.tools import GENERAL_TEXT, REWARDS

pytestmark = pytest.mark.real

STEPS = 30
JOBS = {
    "sft": ["--stage", "sft", *sets(f"sft.max_steps={STEPS}")],
    "grpo": [
        *("--stage", "grpo"),
        *sets(f"grpo.max_steps={STEPS}", f"grpo.rewards={REWARDS}:digits", "grpo.eval_steps=10"),
        *sets("grpo.learning_rate=3e-3", "grpo.beta=0.05", "grpo.max_completion_length=8"),
    ],
    "ppo": [
        *("--stage", "ppo"),
        *sets(f"ppo.max_steps={STEPS}", f"ppo.rewards={REWARDS}:digits", "ppo.eval_steps=10"),
        *sets("ppo.learning_rate=3e-3", "ppo.normalization_samples=16", "ppo.num_mini_batches=2"),
        *sets("ppo.max_completion_length=8"),
    ],
    "crystal": sets(f"ppo.max_steps={STEPS}", "ppo.learning_rate=1e-3", "ppo.reasoning_steps=3"),
    "refiner": sets(f"loop.max_steps={STEPS}", "loop.noise=0.3", "critic_data.tries=1"),
    "hindsight": [
        *("--stage", "hindsight"),
        *sets(f"hindsight.max_steps={STEPS}", "hindsight.max_masking=0.3", GENERAL_TEXT),
    ],
    "dpo": ["--stage", "dpo", *sets(f"dpo.max_steps={STEPS}")],
    "reward_model": sets(f"reward_model.max_steps={STEPS}"),
    "refine": sets(f"sft.max_steps={STEPS}", "audit.batch_size=2"),
}
IN_CI = {"grpo-2-zero2", "ppo-1-null"}
CASES = [
    pytest.param(*case, marks=() if "-".join(map(str, case)) in IN_CI else pytest.mark.exhaustive)
    for method in JOBS
    for case in [(method, 1, "null"), *((method, 2, z) for z in ("null", "zero2", "zero3"))]
]


@pytest.mark.parametrize(("method", "nodes", "deepspeed"), CASES)
def test_sigkill_and_a_wipe_change_no_result(bucket, tmp_path, method, nodes, deepspeed):
    whole, broken = S3Store(bucket.uri("whole")), S3Store(bucket.uri("broken"))
    stage = {"refine": "sft", "crystal": "ppo", "refiner": "loop"}.get(method, method)
    job = [f"jobs/smoke/{method}.yaml", *JOBS[method]]
    job += sets("checkpoint.every_steps=4", f"deepspeed={deepspeed}")
    with Machines(tmp_path, nodes, warm=forking.shared()) as machines:
        assert machines.run(*job, "--output", whole.uri()) == [0] * nodes, machines.log()
        machines.start(*job, "--output", broken.uri())
        assert machines.until(partial(has_checkpoint, broken, stage, 8)), machines.log()
        machines.kill()
        assert machines.wait() == [-9] * nodes
        machines.wipe()
        assert machines.run(*job, "--output", broken.uri()) == [0] * nodes, machines.log()
        assert int(re.search(rf"{stage}: resuming after step (\d+)", machines.log())[1]) >= 8
        assert not [path for s in machines.scratches for path in s.rglob("step-*")]
    found = results(broken)
    assert f"{stage}/model/model.safetensors" in found
    assert [line["step"] for line in found[f"{stage}/metrics.jsonl"]] == list(range(1, STEPS + 1))
    assert max(line["grad_norm"] for line in found[f"{stage}/metrics.jsonl"][8:]) > 0
    assert found == results(whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize("deepspeed", ["null", "zero2"])
def test_two_nodes_of_two_ranks(bucket, tmp_path, deepspeed):
    """With more than two ranks, the order of a sum shows in its bits."""
    whole, broken = S3Store(bucket.uri("whole")), S3Store(bucket.uri("broken"))
    job = ["jobs/smoke/sft.yaml", *JOBS["sft"], "--output", broken.uri()]
    job += sets("checkpoint.every_steps=4", f"deepspeed={deepspeed}", "precision=bf16")
    job += sets("sft.gradient_checkpointing=true")
    with Machines(tmp_path, 2, {"PET_NPROC_PER_NODE": "2"}, warm=forking.shared()) as machines:
        assert machines.run(*job, "--output", whole.uri()) == [0, 0], machines.log()
        machines.start(*job)
        assert machines.until(partial(has_checkpoint, broken, "sft", 8)), machines.log()
        machines.kill()
        machines.wait()
        machines.wipe()
        if deepspeed != "null":
            assert machines.run(*job, *sets("deepspeed=zero3")) == [2, 2]
            assert "with deepspeed: zero2, and cannot be" in machines.log(1)
        assert machines.run(*job) == [0, 0], machines.log()
        assert "resuming after step" in machines.log()
    assert results(broken) == results(whole)


def has_checkpoint(store, stage, step):
    names = " ".join(store.list(f"{stage}/checkpoints"))
    return any(int(found) >= step for found in re.findall(r"step-(\d+)/manifest", names))


@pytest.mark.exhaustive
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_redo_that_is_killed_and_repeated_resumes(bucket, tmp_path, nodes):
    store = S3Store(bucket.uri("run"))
    job = ["jobs/smoke/sft.yaml", "--output", store.uri(), *sets("checkpoint.every_steps=4")]
    redo = [*job, *sets("sft.max_steps=60"), "--redo", "sft"]
    with Machines(tmp_path, nodes, warm=forking.shared()) as machines:
        assert machines.run(*job, *sets("sft.max_steps=2")) == [0] * nodes, machines.log()
        machines.start(*redo)
        assert machines.until(partial(has_checkpoint, store, "sft", 8)), machines.log()
        machines.kill()
        assert machines.wait() == [-9] * nodes
        machines.wipe()
        assert machines.run(*redo) == [0] * nodes, machines.log()
        assert int(re.search(r"sft: resuming after step (\d+)", machines.log())[1]) >= 8
        stored = store.list("sft")
        assert machines.run(*redo) == [0] * nodes, machines.log()
        assert store.list("sft") == stored
