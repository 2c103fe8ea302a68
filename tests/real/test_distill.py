"""Distillation trains alike however it is spread, and resumes exactly."""

import re
from functools import partial

import pytest
import torch

from eval.machines import Machines, results
from refine_core.storage.s3 import S3Store
from tests import forking
from tests.helpers import lines, report, sets
from tests.methods.distill.tools import as_vllm, saved
from tests.real.test_resume import has_checkpoint
from tests.training.tools import ending_often

pytestmark = pytest.mark.real
exhaustive = pytest.mark.exhaustive

# One row is held out, so one of two ranks has nothing to evaluate.
SETTINGS = "distill={batch_size: 8, per_device_train_batch_size: 2, learning_rate: 1e-3, beta: 0.5,"
SETTINGS += " max_completion_length: 8, eval_size: 1, max_steps: 3}"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    student = ending_often(tmp_path_factory.mktemp("student"))
    teacher = saved(tmp_path_factory.mktemp("teacher"), vocab_size=264, tie_word_embeddings=True)
    keys = sets(f"model={student}", f"teacher.model={teacher}", "precision=fp32", SETTINGS)
    return ["jobs/smoke/distill.yaml", *keys]


def train(folder, *arguments):
    with Machines(folder, warm=forking.shared()) as machines:
        assert machines.run(*arguments, "--output", folder / "run") == [0], machines.log()
        assert not re.search(r"Traceback|\wWarning", machines.log())
    names = ("loss", "teacher_kl", "grad_norm", "eval_loss")
    return [x[n] for x in lines(folder / "run/distill/metrics.jsonl") for n in names if n in x]


@pytest.mark.parametrize(
    ("backend", "lora"),
    [
        ("fsdp=true", "null"),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in [
                *((x, "null") for x in ("fsdp=false", "deepspeed=zero2", "deepspeed=zero3")),
                *((x, "{r: 4}") for x in ("fsdp=false", "fsdp=true", "deepspeed=zero3")),
            ]
        ),
    ],
)
def test_two_ranks_train_as_one_does(tmp_path, job, backend, lora):
    job = [*job, "--stage", "distill", *sets(f"distill.lora={lora}")]
    one = train(tmp_path / "one", *job)
    two = train(tmp_path / "two", *job, "--nproc", 2, *sets(backend))
    assert min(one) > 1e-3
    torch.testing.assert_close(two, one, rtol=1e-3, atol=0)


@exhaustive
def test_two_ranks_share_a_served_teacher(tmp_path, job, server):
    server.script = as_vllm(saved(tmp_path / "teacher"))
    job = [*job, *sets("teacher.model=m", f"teacher.url={server.url}", "distill.beta=1")]
    job += sets("audit.max_calibration=0")
    one, two = train(tmp_path / "one", *job), train(tmp_path / "two", *job, "--nproc", 2)
    torch.testing.assert_close(two, one, rtol=0, atol=1e-3)
    one, two = (report(tmp_path / name / "run/audit")["metrics"] for name in ("one", "two"))
    for name in ("teacher_kl", "teacher_loss"):
        assert two[name]["value"] == pytest.approx(one[name]["value"], abs=1e-3)
    assert sum("messages" in x and "max_tokens" in x for x in server.requests) == 2 * 8


@exhaustive
@pytest.mark.parametrize("backend", ["fsdp=true", "deepspeed=zero3"])
def test_a_killed_run_ends_as_an_unbroken_one(bucket, tmp_path, job, backend):
    job = [*job, "--nproc", 2, *sets(backend, "distill.max_steps=16", "checkpoint.every_steps=2")]
    job += sets("precision=bf16", "audit.max_calibration=0")
    whole, broken = (S3Store(bucket.uri(name)) for name in ("whole", "broken"))
    with Machines(tmp_path, warm=forking.shared()) as machines:
        assert machines.run(*job, "--output", whole.uri()) == [0], machines.log()
        machines.start(*job, "--output", broken.uri())
        assert machines.until(partial(has_checkpoint, broken, "distill", 4)), machines.log()
        machines.kill()
        assert machines.wait() == [-9]
        machines.wipe()
        assert machines.run(*job, "--output", broken.uri()) == [0], machines.log()
        assert "distill: resuming after step" in machines.log()
    assert results(broken) == results(whole)
