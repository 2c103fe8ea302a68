"""TRL's loss and gradient on two ranks, and for every combination of settings."""

import os
import subprocess
import sys

import pytest

from refine_core.config.ranks import free_port
from tests.training.parity import EVERY, SOME, gaps

pytestmark = pytest.mark.real


@pytest.mark.exhaustive
def test_every_combination_on_one_rank(tmp_path):
    found = [gaps(tmp_path / str(number), case) for number, case in enumerate(EVERY)]
    assert_small(found, EVERY)


@pytest.mark.parametrize("which", ["some", pytest.param("every", marks=pytest.mark.exhaustive)])
def test_on_two_ranks(tmp_path, which):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.training.parity", tmp_path, which],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=900)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for output in outputs:
        lines = [line.split() for line in output.splitlines() if line.startswith("gaps")]
        found = [(float(loss), float(gradient)) for _, loss, gradient in lines]
        assert_small(found, SOME if which == "some" else EVERY)


def assert_small(found, cases):
    print("The largest gaps, in loss and in gradient:", *map(max, zip(*found, strict=True)))
    assert [case for case, own in zip(cases, found, strict=True) if not max(own) < 1e-5] == []
