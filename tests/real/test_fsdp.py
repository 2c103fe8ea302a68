"""Whole jobs under FSDP2, on machines that share nothing but the store."""

import re
from functools import partial

import pytest
import torch
from safetensors.torch import load

from eval.machines import Machines, results
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import sets
from tests.real.test_resume import JOBS, STEPS, has_checkpoint

pytestmark = pytest.mark.real
exhaustive = pytest.mark.exhaustive

STAGES = {"refine": "sft", "crystal": "ppo", "refiner": "loop"}
# The number of machines, and the job's `fsdp`.
ONE, TWO, DDP = (1, "true"), (2, "true"), (2, "false")


def run_twice(bucket, folder, method, before, after, *keys):
    """Return the stores of an unbroken run, and of one that was killed and lost its disks."""
    whole, broken = S3Store(bucket.uri("whole")), S3Store(bucket.uri("broken"))
    stage = STAGES.get(method, method)

    def job(store, fsdp):
        own = sets("checkpoint.every_steps=4", f"fsdp={fsdp}", *keys)
        return [f"jobs/smoke/{method}.yaml", *JOBS[method], *own, "--output", store.uri()]

    with Machines(folder / "before", before[0], warm=forking.shared()) as machines:
        assert not any(machines.run(*job(whole, before[1]))), machines.log()
        assert not re.search(r"Traceback|\wWarning", machines.log())
        machines.start(*job(broken, before[1]))
        assert machines.until(partial(has_checkpoint, broken, stage, 8)), machines.log()
    with Machines(folder / "after", after[0], warm=forking.shared()) as machines:
        assert not any(machines.run(*job(broken, after[1]))), machines.log()
        assert (
            8 <= int(re.search(rf"{stage}: resuming after step (\d+)", machines.log())[1]) < STEPS
        )
    return whole, broken


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (TWO, ONE),
        *(pytest.param(*x, marks=exhaustive) for x in [(ONE, TWO), (TWO, DDP), (DDP, TWO)]),
    ],
)
def test_a_run_finishes_on_other_ranks_and_with_another_backend(bucket, tmp_path, before, after):
    stores = run_twice(bucket, tmp_path, "sft", before, after, "precision=fp32")
    weights = [load(store.read("sft/model/model.safetensors")) for store in stores]
    losses = [[line["loss"] for line in results(store)["sft/metrics.jsonl"]] for store in stores]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)
    torch.testing.assert_close(*losses, rtol=0, atol=1e-3)


@exhaustive
@pytest.mark.parametrize("method", JOBS)
def test_each_method_resumes_exactly(bucket, tmp_path, method):
    whole, broken = map(results, run_twice(bucket, tmp_path, method, TWO, TWO))
    logged = broken[f"{STAGES.get(method, method)}/metrics.jsonl"]
    assert max(line["grad_norm"] for line in logged[8:]) > 0
    assert broken == whole
