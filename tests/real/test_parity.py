"""TRL's loss and gradient on two ranks of each backend, and for every combination of settings."""

import os
import subprocess
import sys

import pytest
import torch

from refine_core.config.ranks import reserve_port
from tests.training.parity import EVERY, TWO_RANKS, gaps

pytestmark = pytest.mark.real


@pytest.mark.exhaustive
def test_every_combination_on_one_rank(tmp_path):
    found = [gaps(tmp_path / str(number), case) for number, case in enumerate(EVERY)]
    assert_small(found, EVERY)


@pytest.mark.parametrize("which", ["some", pytest.param("every", marks=pytest.mark.exhaustive)])
def test_on_two_ranks(tmp_path, which):
    on_two_ranks("tests.training.parity", tmp_path, which)
    cases = TWO_RANKS[which]
    found = [gaps(tmp_path, case, torch.load(tmp_path / f"{case}-1.pt")) for case in cases]
    assert_small(found, cases)


def on_two_ranks(module, *arguments):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def assert_small(found, cases):
    print("The largest gaps, in loss and in gradient:", *map(max, zip(*found, strict=True)))
    assert [case for case, own in zip(cases, found, strict=True) if not max(own) < 1e-5] == []
