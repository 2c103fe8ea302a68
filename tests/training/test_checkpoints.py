"""Manifests and receipts of this format and of others, and which files a machine fetches."""

import json
from types import SimpleNamespace

import pytest

from refine_core import InputError
from refine_core.config.ranks import Ranks
from refine_core.distributed import RankGroup
from refine_core.storage.files import write_json, write_text
from refine_core.storage.workspace import Workspace
from refine_core.training.checkpoints.restoring import restore
from refine_core.training.checkpoints.store import MANIFEST, CheckpointStore, File, Receipt
from tests.real.conftest import bucket, minio  # noqa: F401

RECEIPT = "receipts/rank-0.json"
each_record = pytest.mark.parametrize("name", [MANIFEST, RECEIPT])


def written(checkpoints, names=("weights",), ranks=1, deepspeed=None):
    """Step 2's files on this machine, and a receipt for them."""
    for name in names:
        write_text(checkpoints.path(2, name), name)
    files = {name: File.of(checkpoints.path(2, name)) for name in names}
    return Receipt(step=2, ranks=ranks, deepspeed=deepspeed, files=files, rank=0, attempt="a")


@pytest.fixture
def checkpoints(tmp_path):
    return CheckpointStore(Workspace.at(tmp_path), "sft")


@each_record
@pytest.mark.parametrize(("changed", "version"), [({}, 2), ({"format_version": 1}, 1)])
def test_a_checkpoint_keeps_its_format_even_if_committed_late(checkpoints, name, changed, version):
    write_json(checkpoints.path(2, name), written(checkpoints).model_dump() | changed)
    assert [each.format_version for each in checkpoints.manifests("")] == [version]
    assert restore(checkpoints, RankGroup(Ranks()), 1, None) == 2
    assert json.loads(checkpoints.path(2, MANIFEST).read_text())["format_version"] == version


@each_record
@pytest.mark.parametrize("changed", [{}, {"files": ["of another shape"]}])
def test_a_newer_format_is_refused_and_kept(checkpoints, name, changed):
    newer = written(checkpoints).model_dump() | changed | {"format_version": 3}
    write_json(checkpoints.path(2, name), newer)
    before = checkpoints.store.list("")
    with pytest.raises(InputError, match=f"{name} was written by a newer Refine"):
        restore(checkpoints, RankGroup(Ranks()), 1, None)
    with pytest.raises(InputError, match="newer Refine"):
        checkpoints.manifests("")
    assert checkpoints.store.list("") == before


@each_record
@pytest.mark.parametrize("content", ["", "[]", '{"format_version": "2"}', '{"format_version": 2}'])
def test_damage_is_not_taken_for_a_newer_format(checkpoints, name, content):
    write_text(checkpoints.path(2, name), content)
    assert restore(checkpoints, RankGroup(Ranks()), 1, None) == 0
    assert not checkpoints.stored_steps()


@pytest.mark.real
@pytest.mark.parametrize(("ranks", "fetched"), [(2, [True, False]), (3, [True, True])])
def test_a_machine_fetches_others_shards_only_to_reshard(bucket, ranks, fetched):  # noqa: F811
    checkpoints = CheckpointStore(Workspace.at(bucket.uri("run")), "sft")
    names = [f"global_step2/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
    receipt = written(checkpoints, names, 2, "zero2")
    write_json(checkpoints.path(2, RECEIPT), receipt.model_dump())
    checkpoints.upload(receipt)
    checkpoints.commit([receipt], 1)
    checkpoints.drop_copies()
    first = SimpleNamespace(ranks=Ranks(0, ranks), gather=lambda x: [x], from_lead=lambda f: f())
    assert restore(checkpoints, first, 1, "zero2") == 2
    assert [checkpoints.path(2, name).read_text() == name for name in names] == fetched
