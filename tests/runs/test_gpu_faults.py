"""A GPU's own error is a passing fault, and a bug on one is not. All of them are injected.

The texts are those of libcudart 13 and of torch's c10/cuda.
"""

import pytest
import torch

from refine_core import RefineError, TransientError
from refine_core.models.gpu_faults import require_given_gpus
from refine_core.models.loading import ModelSpec, device, loading
from refine_core.runs.checks.findings import Target
from refine_core.runs.checks.resources import check_gpus
from refine_core.runs.launch.diagnosis import explain, reconsider
from refine_core.runs.launch.failures import Failure, Weight
from tests.helpers import refine, sets

ECC = "CUDA error: uncorrectable ECC error encountered"
ASSERT = "CUDA error: device-side assert triggered"
HARDWARE = [
    ECC,
    "CUDA error: uncorrectable NVLink error detected during the execution",
    "CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error",
    "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "CUDA error: unknown error",
    "CUDA driver initialization failed, you might not have a CUDA gpu.",
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 802: system not yet initialized",
    "NCCL error: unhandled cuda error\nCuda failure 'uncorrectable ECC error encountered'",
]
BUGS = [
    ASSERT,
    "CUDA error: an illegal memory access was encountered",
    "NCCL error: unhandled cuda error\nCuda failure 'an illegal memory access was encountered'",
    f"{ASSERT}\nCUDA error: unknown error",
]
ABORTED = Failure("It aborted.", 175, Weight.ECHO)
CRASHED = Failure("It crashed.", 1, Weight.CRASH)


@pytest.fixture(autouse=True)
def node(monkeypatch):
    monkeypatch.setenv("REFINE_NODE_NAME", "gpu-17")
    require_given_gpus.cache_clear()
    yield
    require_given_gpus.cache_clear()


@pytest.mark.parametrize("text", HARDWARE)
def test_a_hardware_error_passes_and_names_the_node(text):
    output = f"terminate called after throwing an instance of 'c10::Error'\n  what():  {text}\n"
    found = [reconsider(failure, output, "sft") for failure in (ABORTED, CRASHED)]
    for failure in (explain(RuntimeError(text), "sft"), *found):
        assert (failure.exit_code, failure.weight) == (175, Weight.TRANSIENT)
        assert "A GPU of the node gpu-17 has failed" in failure.message


@pytest.mark.parametrize("text", BUGS)
def test_a_bug_on_the_gpu_is_a_crash(text):
    for failure in (explain(RuntimeError(text), "sft"), reconsider(ABORTED, text, "sft")):
        assert failure.exit_code == 1
        assert "The stage sft crashed" in failure.message


def test_a_hardware_error_within_a_load_is_no_input_error():
    with pytest.raises(RefineError) as raised, loading(ModelSpec("tiny:causal")):
        raise RuntimeError(ECC)
    assert explain(raised.value, "sft").exit_code == 175


def test_other_output_changes_nothing():
    warned = "x.py:1: UserWarning: CUDA initialization: CUDA unknown error\nan unknown error"
    assert reconsider(CRASHED, warned, "sft") == CRASHED
    assert reconsider(explained := Failure.of(RefineError("No.")), ECC, "sft") == explained


@pytest.mark.parametrize("use", [device, lambda: check_gpus(Target("now", 2, 2))])
@pytest.mark.parametrize(
    ("error", "count", "said"),
    [("No CUDA GPUs are available", 0, "No CUDA GPUs"), (None, 1, "sees 1 of the 2")],
)
def test_a_pod_that_lacks_its_gpus_does_not_go_on_without(monkeypatch, use, error, count, said):
    def init():
        if error:
            raise RuntimeError(error)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, fake in {"init": init, "device_count": lambda: count, "is_available": bool}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    assert device().type == "cpu"  # As on a laptop whose driver is too old.
    require_given_gpus.cache_clear()
    monkeypatch.setenv("REFINE_GPUS", "2")
    with pytest.raises(TransientError, match=f"gpu-17 has failed: .*{said}"):
        use()


ABORTING = """\
import os, resource
def reward(completions, **_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"  what():  {}\\n")
    os.abort()
"""


@pytest.mark.real
@pytest.mark.parametrize(
    ("text", "code", "said"), [(ECC, 175, "node gpu-17"), (ASSERT, 1, f"crashed: {ASSERT}")]
)
def test_a_rank_that_aborts_is_judged_by_its_last_words(tmp_path, text, code, said):
    (path := tmp_path / "mine.py").write_text(ABORTING.format(text))
    own = sets(f"grpo.rewards={path}:reward", f"output={tmp_path / 'run'}")
    log = refine("run", "jobs/smoke/grpo.yaml", *own, code=code).stderr
    assert f"what():  {text}" in log
    assert said in log
