"""DPO against TRL for each loss and on two ranks of each backend, and as a whole job."""

from typing import get_args

import pytest
import torch

from refine_core.config.dpo import LossType
from tests.helpers import lines, refine, report, sets
from tests.real.test_parity import assert_small, on_two_ranks
from tests.training.dpo_parity import ON_RANKS, Case, gaps
from tests.training.tools import weights

pytestmark = pytest.mark.real
CASES = [
    *map(Case, get_args(LossType)),
    Case(
        "sigmoid bco_pair sft", "qwen3", "lora checkpointed", more={"loss_weights": [0.8, 0.2, 1]}
    ),
    Case("ipo", "gpt2", more={"max_length": 30}),
    Case("udpo", more={"label_smoothing": 0}),
    Case("discopop", "gemma2", more={"discopop_tau": 0.5}),
    Case(kind="qwen3_moe"),
]


def test_each_loss_and_its_gradient_are_trls(tmp_path):
    assert_small([gaps(tmp_path / str(n), case) for n, case in enumerate(CASES)], CASES)


def test_so_they_are_on_two_ranks_of_each_backend(tmp_path):
    on_two_ranks("tests.training.dpo_parity", tmp_path)
    found = [gaps(tmp_path, c, torch.load(tmp_path / str(c) / "1/found.pt")) for c in ON_RANKS]
    assert_small(found, ON_RANKS)
    for case in ON_RANKS:  # Each rank has stored its own part of the reference.
        files = (tmp_path / str(case)).glob("shared/dpo/partial/reference/*/*.json")
        assert {file.stem[-1] for file in files} == ({"0"} if case.extras else {"0", "1"})


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["fsdp=false", "fsdp=true", "deepspeed=zero3"])
def test_a_job_on_two_ranks_trains_evaluates_and_audits_as_on_one(tmp_path, backend):
    job = ["run", "jobs/smoke/dpo.yaml", *sets("precision=fp32", "audit.max_tokens=4")]
    refine(*job, "--output", one := tmp_path / "one")
    refine(*job, "--output", two := tmp_path / "two", "--nproc", 2, *sets(backend))
    assert torch.allclose(weights(one / "dpo"), weights(two / "dpo"), atol=2e-4)
    last = [lines(run / "dpo/metrics.jsonl")[-1] for run in (one, two)]
    assert last[0] == pytest.approx(last[1], abs=1e-3)
    shares = [report(run / "audit")["metrics"]["preference_accuracy"] for run in (one, two)]
    assert shares[0] == shares[1]
