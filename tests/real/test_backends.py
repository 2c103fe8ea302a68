"""DDP and FSDP2 on two ranks, against one device. One pair of processes runs all the cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor

from refine_core.config.ranks import Ranks, reserve_port
from refine_core.distributed import RankGroup
from refine_core.errors import InputError
from refine_core.training.backends.fsdp import Fsdp
from refine_core.training.backends.replicated import Replicated
from tests.helpers import ROOT
from tests.training.backend_cases import CASES, STEPS, STOP, assert_same, state_of

pytestmark = pytest.mark.real
ALONE = RankGroup(Ranks())
KINDS = {"fsdp": Fsdp, "ddp": Replicated}


def save(backend, folder):
    """As the saver does it: each rank has a folder of its own, and no two share a file's name."""
    own = folder.with_name(f"{folder.name}-{backend.rank_group.ranks.rank}")
    own.mkdir(parents=True)
    backend.save(own)
    names = [path.relative_to(own) for path in own.rglob("*") if path.is_file()]
    every = [name for some in backend.rank_group.gather(names) for name in some]
    assert len(every) == len(set(every))
    shutil.copytree(own, folder, dirs_exist_ok=True)
    backend.rank_group.gather(None)


def run_rank(folder, rank_group):
    for name, case in CASES.items():
        found = {}
        for label, kind in KINDS.items():
            backend = case.backend(kind, rank_group)
            figures = case.train(backend, range(STOP))
            save(backend, folder / name / label)
            found[label, "stopped"] = state_of(backend)
            found[label, "figures"] = figures + case.train(backend, range(STOP, STEPS))
            found[label, "finished"] = state_of(backend)
        for label, kind in KINDS.items():
            backend = case.backend(kind, rank_group)
            backend.load(folder / name / label)
            case.train(backend, range(STOP, STEPS))
            found[label, "resumed"] = state_of(backend)
            for source in sorted({*KINDS, "one"} - {label}):
                backend.load(folder / name / source)
                found[label, "read", source] = state_of(backend)
            own = (
                x.to_local() if isinstance(x, DTensor) else x for x in backend.model.parameters()
            )
            found[label, "held"] = rank_group.gather(sum(x.numel() for x in own))
        if rank_group.ranks.leads:
            torch.save(found, folder / name / "found.pt")
    rank_group.close()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    for name, case in CASES.items():
        backend = case.backend(Replicated, ALONE)
        case.train(backend, range(STOP))
        save(backend, folder / name / "one")
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port()), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", __name__, folder]
    ranks = [subprocess.Popen([*command, rank], env=os.environ | env, cwd=ROOT) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("label", KINDS)
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_as_one_device_does(folder, name, label):
    case, found = CASES[name], torch.load(folder / name / "found.pt")
    alone = case.backend(Replicated, ALONE)
    # In bf16, a last bit of a weight can change how it is rounded for the next pass.
    share = 2e-2 if case.precision == "bf16" else 1e-4
    figures = case.train(alone, range(STEPS))
    torch.testing.assert_close(found[label, "figures"], figures, rtol=share, atol=0)
    trained, expected = found[label, "finished"], state_of(alone)
    assert trained.keys() == expected.keys()
    for kind in ("weight", "exp_avg", "exp_avg_sq", "step"):
        keys = [key for key in expected if key.startswith(f"{kind}/")]
        ours, theirs = (torch.cat([x[key].flatten() for key in keys]) for x in (trained, expected))
        assert (ours - theirs).norm() <= share * theirs.norm(), kind


@pytest.mark.parametrize("name", CASES)
def test_a_resume_is_exact_and_every_backend_reads_every_checkpoint(folder, name):
    found, alone = torch.load(folder / name / "found.pt"), CASES[name].backend(Replicated, ALONE)
    for source in (*KINDS, "one"):
        alone.load(folder / name / source)
        for label in KINDS.keys() - {source}:
            assert_same(found[label, "read", source], state_of(alone))
        if source in KINDS:
            assert_same(found[source, "stopped"], state_of(alone))
            assert_same(found[source, "resumed"], found[source, "finished"])


def test_each_rank_of_fsdp_holds_half_of_the_model(folder):
    for name in CASES:
        found = torch.load(folder / name / "found.pt")
        whole = found["ddp", "held"][0]
        assert sum(found["fsdp", "held"]) == whole
        assert max(found["fsdp", "held"]) < 0.65 * whole  # Three experts split as two and one.


@pytest.mark.parametrize("rank", [0, 1])
def test_a_checkpoint_that_lacks_a_shard_is_refused(folder, tmp_path, rank):
    copy = shutil.copytree(folder / "tied/fsdp", tmp_path / "copy")
    (copy / f"state/exp_avg-{rank}.safetensors").unlink()
    with pytest.raises(InputError, match="it has no exp_avg/"):
        CASES["tied"].backend(Replicated, ALONE).load(copy)


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), RankGroup(Ranks(int(sys.argv[2]), 2, 2)))
