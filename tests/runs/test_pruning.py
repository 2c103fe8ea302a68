"""Which checkpoints a finished stage keeps. The runner and the store are real."""

from itertools import count

import pytest

from refine_core.runs.results import publish
from refine_core.storage.files import encode, json_text
from refine_core.training.checkpoints.store import MANIFEST, CheckpointStore, File, Manifest
from tests.helpers import call, sets
from tests.real.conftest import bucket, minio  # noqa: F401
from tests.runs.test_redo import STEPS, Scripted

ON_BOTH = pytest.mark.parametrize(
    "scripted", ["folder", pytest.param("s3", marks=pytest.mark.real)], indirect=True
)


@pytest.fixture
def scripted(request, tmp_path, monkeypatch):
    on_s3 = getattr(request, "param", None) == "s3"
    output = request.getfixturevalue("bucket").uri("run") if on_s3 else tmp_path / "run"
    return Scripted(output, monkeypatch)


def steps(scripted):
    return CheckpointStore(scripted.workspace, "sft").stored_steps()


def store_checkpoint(scripted, step):
    files = {"weights": File(size=4, sha256="")}
    manifest = Manifest(step=step, ranks=1, deepspeed=None, files=files).model_dump()
    scripted.store.write(f"sft/checkpoints/step-{step}/weights", b"1234")
    scripted.store.write(f"sft/checkpoints/step-{step}/{MANIFEST}", encode(json_text(manifest)))


def test_a_real_stage_keeps_its_newest(tmp_path):
    settings = sets("sft.max_steps=4", "checkpoint.every_steps=1")
    call("run", "jobs/smoke/sft.yaml", "--stage=sft", "--output", tmp_path, *settings)
    assert [path.name for path in (tmp_path / "sft/checkpoints").iterdir()] == ["step-3"]


@ON_BOTH
@pytest.mark.parametrize(
    ("name", "content"), [(MANIFEST, None), (MANIFEST, b"{"), ("weights", None), ("weights", b"1")]
)
def test_a_newer_one_that_is_not_whole_does_not_take_its_place(scripted, name, content):
    scripted.run(dies_at=("sft", 1))
    for step in (2, 4, 10):
        store_checkpoint(scripted, step)
    scripted.store.delete(key := f"sft/checkpoints/step-10/{name}")
    if content:
        scripted.store.write(key, content)
    publish(scripted.workspace, "sft", {})
    assert steps(scripted) == {4: True}


@ON_BOTH
def test_a_kill_at_any_change_loses_no_work_and_the_next_run_prunes(scripted):
    cut_short = 0
    for changes in count():
        scripted.run(redo=f"sft:{changes}", dies_at=("sft", STEPS))
        scripted.store.write("sft/checkpoints/step-1/weights", b"")
        taken = scripted.run(stage="sft", dies_after=changes)
        is_done, left = scripted.states()["sft"] == "done", steps(scripted)
        cut_short += left.get(STEPS, False) and sum(left.values()) < STEPS and len(left) > 1
        assert left.get(STEPS) or left == {2: True, 1: True}
        if left.get(STEPS):
            assert (taken, scripted.run(stage="sft")) == ([("sft", STEPS)], [])
            assert steps(scripted) == {STEPS: True}
            assert CheckpointStore(scripted.workspace, "sft").local_steps() in ([STEPS], [])
        if is_done:
            break
    assert cut_short


def test_a_job_may_keep_more_and_a_later_run_takes_none_from_a_finished_stage(scripted):
    scripted.run(1, 1, "checkpoint.keep=3")
    assert scripted.run() == []
    assert steps(scripted) == {3: True, 2: True, 1: True}
