"""The DeepSpeed backend by itself, against one device."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from eval.machines import ROOT
from refine_core.config.ranks import Ranks, reserve_port
from refine_core.distributed import RankGroup
from refine_core.models.loading import ModelSpec
from refine_core.training.backends.replicated import Replicated
from tests.real import zero_ranks
from tests.real.zero_ranks import CASES, FILES, REFUSED, SCHEDULE, SETTINGS, loader, logits_of
from tests.training.tools import architecture

pytestmark = pytest.mark.real
each_case = pytest.mark.parametrize("case", CASES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Odd sizes leave padding in the shards."""
    folder = tmp_path_factory.mktemp("zero")
    sizes = {"vocab_size": 31, "hidden_size": 22, "intermediate_size": 13, "head_dim": 4}
    model = architecture("llama", 1, tie_word_embeddings=True, mlp_bias=True, **sizes)
    model.save_pretrained(folder / "base")
    for name, content in FILES.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def launch(folder, ranks, start):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": reserve_port(), "WORLD_SIZE": ranks}
    shared |= {"OMP_NUM_THREADS": 1, "TORCH_EXTENSIONS_DIR": folder / "compiled"}
    running = []
    for rank in range(ranks):
        own = {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        command = [sys.executable, "-m", zero_ranks.__name__, folder, rank, ranks, start]
        running.append(subprocess.Popen(map(str, command), env=os.environ | own, cwd=ROOT))
    try:
        assert [process.wait(600) for process in running] == [0] * ranks
    finally:
        for process in running:
            process.kill()
    return torch.load(folder / "found.pt")


@pytest.fixture(scope="module")
def on_two(folder):
    return launch(folder, 2, 0)


@pytest.fixture(scope="module")
def then_on_one_and_three(folder, on_two):
    return launch(folder, 1, 2), launch(folder, 3, 4)


def one_device(folder, case):
    spec = ModelSpec(str(folder / "base"), precision="fp32")
    backend = Replicated(spec, SETTINGS, RankGroup(Ranks()))
    backend.prepare(loader(folder, case), SCHEDULE)
    return backend


def limits(case):
    return {"rtol": 0.05, "atol": 0.02} if "bf16" in case else {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize("case", [case for case in CASES if case != "own_training"])
def test_two_ranks_train_what_one_device_does(folder, on_two, case):
    backend = one_device(folder, case)
    assert_close(on_two[case]["figures"], zero_ranks.train(backend, range(6)), **limits(case))
    if "bf16" not in case:
        assert_close(on_two[case]["weights"], zero_ranks.weights_of(backend), **limits(case))


def test_a_files_scheduler_takes_the_jobs_rate_and_length(on_two):
    rates = [rate for _, rate in on_two["own_training"]["figures"]]
    assert rates[2:] == pytest.approx([0.01, 0.01, 0.0075, 0.005])


@each_case
def test_the_model_and_its_weights_are_the_same_within_full_weights(on_two, case):
    for name in ("logits", "weights"):
        assert_close(on_two[case][f"{name} within"], on_two[case][name], rtol=0, atol=0)


@pytest.mark.parametrize("case", ["zero1 bf16", "zero3 bf16"])
def test_bf16_trains_fp32_masters(on_two, case):
    master = on_two[case]["weights"]["model.embed_tokens.weight"]
    assert (master != master.bfloat16().float()).float().mean() > 0.9


@pytest.mark.parametrize("case", [case for case in CASES if "bf16" not in case])
def test_the_reference_is_the_untrained_model_and_only_zero3_shards_it(folder, on_two, case):
    backend, found = one_device(folder, case), on_two[case]
    assert_close(found["reference"], logits_of(backend.model, backend))
    assert not torch.allclose(found["reference"], found["logits"], atol=0.01)
    assert found["other held"] == 31 * 22
    if "lora" not in case:
        assert (found["reference held"] == 0) == case.startswith(("zero3", "sub_groups"))


@each_case
def test_one_ranks_infinite_gradient_gives_a_norm_that_is_not_a_number(on_two, case):
    assert not math.isfinite(on_two[case]["diverged"])


@each_case
def test_a_resume_is_bit_identical(on_two, case):
    found = on_two[case]
    assert_close(found["resumed"], (found["figures"][2:], found["weights"]), rtol=0, atol=0)


@each_case
def test_two_ranks_resume_on_one_and_that_on_three(on_two, then_on_one_and_three, case):
    (on_one, _), (on_three, weights) = (found[case] for found in then_on_one_and_three)
    assert_close(on_one + on_three, on_two[case]["figures"][2:], **limits(case))
    assert_close(weights, on_two[case]["weights"], **limits(case))


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused_in_the_users_file_is_bad_input(on_two, message):
    assert "bad-0.json: " in on_two[message]
    assert message in on_two[message]


def test_a_checkpoint_whose_weights_were_reordered_resumes(on_two):
    torch.testing.assert_close(on_two["reordered"], on_two["zero2"]["weights"], **limits("zero2"))


def test_deepspeeds_own_group_leaves_a_wait_to_the_watchdog():
    """torch's own limit is 30 minutes on gloo, and 10 on NCCL."""
    code = (
        "import torch\nfrom refine_core.config.ranks import Ranks\n"
        "from refine_core.training.backends.deepspeed import _start\n"
        "group = _start(Ranks()).utils.groups._get_data_parallel_group()\n"
        "print(group._get_backend(torch.device('cpu')).options._timeout.days)\n"
        "print(torch.distributed.distributed_c10d._get_default_timeout('nccl').days)"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.split()[-2:] == ["20", "20"]


def test_nothing_is_compiled(folder, on_two):
    assert not (folder / "compiled").exists()
