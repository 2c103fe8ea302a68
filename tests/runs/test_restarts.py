import json

import pytest

from refine_core.errors import RefineError
from refine_core.runs.record import StageRecord
from refine_core.storage.store import FolderStore
from tests.helpers import refine, sets


@pytest.fixture(autouse=True)
def limit(monkeypatch):
    monkeypatch.setenv("REFINE_MAX_RESTARTS", "1")


def test_stops_and_restarts_after_progress_never_count(tmp_path):
    stage, store = StageRecord(), FolderStore(tmp_path)
    for step in range(5):
        for stage.state in ("running", "stopped", "stopped", "running"):
            stage.count_start("sft", store)
        store.write(f"sft/checkpoints/step-{step}/manifest.json", b"")
    for _ in range(2):
        stage.count_start("sft", store)
    with pytest.raises(RefineError, match=r"started 2 times and stored nothing new.*was killed"):
        stage.count_start("sft", store)
    assert stage.starts == 22


def test_a_run_gives_up_with_the_last_cause_and_can_be_started_again(server, tmp_path):
    server.script = lambda request: (503, {}, {"error": {"message": "down for repairs"}})
    settings = sets(f"teacher.url={server.url}", "teacher.model=m", "teacher.retries=0")
    command = ["run", "jobs/smoke/refine.yaml", "--output", tmp_path, *settings]
    said = [refine(*command, code=code).stderr for code in (175, 175, 1, 175)]
    assert "gives up. The last time:" in said[2]
    assert "down for repairs" in said[2]
    assert json.loads((tmp_path / "run.json").read_text())["stages"]["traces"]["starts"] == 3
