import json

import pytest

from refine_core.errors import RefineError
from refine_core.runs.record import StageRecord, StoredWork
from refine_core.storage.store import FolderStore
from tests.helpers import refine, sets


@pytest.fixture(autouse=True)
def limit(monkeypatch):
    monkeypatch.setenv("REFINE_MAX_RESTARTS", "1")


def start(stage, store, stages_done=0):
    return stage.count_start("sft", StoredWork.find("sft", store, stages_done))


def test_stops_and_restarts_after_progress_never_count(tmp_path):
    stage, store = StageRecord(), FolderStore(tmp_path)
    for step in range(1, 6):
        for stage.state in ("running", "stopped", "stopped", "running"):
            start(stage, store)
        store.write(f"sft/checkpoints/step-{step}/manifest.json", b"")
    for _ in range(2):
        start(stage, store)
    with pytest.raises(RefineError, match=r"started 2 times and stored nothing new.*was killed"):
        start(stage, store)
    assert stage.starts == 22


@pytest.mark.parametrize(
    "left", ["checkpoints/step-{}/model.safetensors", ".trainer/rank-0/{}/a", "model/part-{}"]
)
def test_files_that_no_restart_can_use_do_not_lift_the_limit(tmp_path, left):
    stage, store = StageRecord(), FolderStore(tmp_path)
    store.write("sft/checkpoints/step-1/manifest.json", b"")
    for number in (2, 3):
        assert not start(stage, store)
        store.write(f"sft/{left.format(number)}", b"")
    store.delete("sft/checkpoints/step-1")  # As a resume does if it is damaged.
    with pytest.raises(RefineError, match="stored nothing new"):
        start(stage, store)


def test_a_start_finds_once_that_the_one_before_it_stored_work(tmp_path):
    stage, store = StageRecord(state="stopped"), FolderStore(tmp_path)
    assert not start(stage, store)
    for key in ("sft/checkpoints/step-9/manifest.json", "sft/partial/a/0-0.json", "judge-cache/a"):
        store.write(key, b"")
        stage = StageRecord.model_validate_json(stage.model_dump_json())
        assert [start(stage, store) for _ in range(2)] == [True, False]
    assert [start(stage, store, stages_done=1) for _ in range(2)] == [True, False]


def test_a_run_gives_up_with_the_last_cause_and_can_be_started_again(server, tmp_path):
    server.script = lambda request: (503, {}, {"error": {"message": "down for repairs"}})
    settings = sets(f"teacher.url={server.url}", "teacher.model=m", "teacher.retries=0")
    command = ["run", "jobs/smoke/refine.yaml", "--output", tmp_path, *settings]
    said = [refine(*command, code=code).stderr for code in (175, 175, 1, 175)]
    assert "gives up. The last time:" in said[2]
    assert "down for repairs" in said[2]
    assert json.loads((tmp_path / "run.json").read_text())["stages"]["traces"]["starts"] == 3
