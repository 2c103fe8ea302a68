"""`refine run` with `engine: vllm`."""

import pytest

from eval.machines import Machines
from tests.helpers import refine, sets
from tests.training.tools import REWARDS, weights
from tests.vllm.tools import LARGEST_GAP, gaps, history, on_two_ranks, rewards

pytestmark = pytest.mark.vllm


def test_a_killed_run_ends_as_an_unbroken_one_and_two_ranks_draw_the_same(
    model, tmp_path, monkeypatch
):
    monkeypatch.setenv("GATES", str(tmp_path))
    job = ["jobs/smoke/grpo.yaml", "--stage", "grpo", *sets(f"model={model}", "engine=vllm")]
    job += sets(f"grpo.rewards={REWARDS}:gated", "grpo.learning_rate=3e-3", "grpo.max_steps=6")
    job += sets("precision=fp32", "checkpoint.every_steps=2")
    whole, broken, shared = (tmp_path / name for name in ("whole", "broken", "shared"))
    refine("run", *job, "--output", whole)
    refine("run", *job, "--output", shared, "--nproc", 2)
    (tmp_path / "3").touch()
    with Machines(tmp_path / "machines") as machines:
        machines.start(*job, "--output", broken)
        saved = broken / "grpo/checkpoints/step-2/manifest.json"
        assert machines.until(lambda: saved.exists() and (tmp_path / "3.rank-0").exists())
        machines.kill()
        assert machines.wait() == [-9]
    (tmp_path / "3").unlink()
    assert "grpo: resuming after step 2" in refine("run", *job, "--output", broken).stderr

    logged = history(whole / "grpo")
    assert len(set(rewards(logged))) == 6
    assert history(broken / "grpo") == logged
    assert weights(broken / "grpo").equal(weights(whole / "grpo"))
    assert rewards(history(shared / "grpo"))[0] == pytest.approx(rewards(logged)[0])
    assert max(gaps(logged + history(shared / "grpo"))) < LARGEST_GAP


@pytest.mark.exhaustive
@pytest.mark.parametrize("sharding", ["deepspeed=zero3", "fsdp=true"])
@pytest.mark.parametrize(("method", "lora"), [("grpo", "null"), ("ppo", "{}")])
def test_sharded_weights_reach_each_ranks_engine(model, tmp_path, sharding, method, lora):
    logged = on_two_ranks(method, tmp_path, model, [sharding], lora=lora)
    assert max(gaps(logged)) < LARGEST_GAP
