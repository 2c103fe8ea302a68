"""The real libraries, each with a store of its own on this machine."""

import json
import signal
import subprocess
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from refine_core.config.ranks import reserve_port
from tests.helpers import REFINE, ROOT, lines, refine, sets

pytestmark = pytest.mark.real


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    own = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    own |= {f"WANDB_{part}DIR": str(tmp_path) for part in ("", "CACHE_", "CONFIG_", "DATA_")}
    own |= {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for name, value in own.items():
        monkeypatch.setenv(name, value)


def command(folder, *more):
    return ["run", "jobs/smoke/sft.yaml", "--stage=sft", f"--output={folder}", *sets(*more)]


def test_each_tracker_has_the_logs_numbers_in_one_run_across_a_stop(tmp_path):
    import mlflow

    settings = [
        "report_to=[tensorboard, wandb, mlflow]",
        "sft.max_steps=60",
        "checkpoint.every_steps=5",
    ]
    arguments = command(run := tmp_path / "run", *settings)
    with subprocess.Popen([*REFINE, *arguments], cwd=ROOT) as runner:
        while not any(run.glob("sft/checkpoints/*/manifest.json")):
            assert runner.poll() is None
            time.sleep(0.01)
        runner.send_signal(signal.SIGTERM)
    assert runner.returncode == 143
    assert "has failed" not in (said := refine(*arguments).stderr), said
    logged = lines(run / "sft/metrics.jsonl")
    losses = {line["step"]: pytest.approx(line["loss"]) for line in logged}
    board = EventAccumulator(str(run / "sft/tensorboard")).Reload()
    assert [(e.step, e.value) for e in board.Scalars("train/loss")] == [*losses.items()]
    assert board.Scalars("eval/loss")[-1].value == pytest.approx(logged[-1]["eval_loss"])
    [flow] = mlflow.search_runs(experiment_names=["refine"], output_format="list")
    history = mlflow.MlflowClient().get_metric_history(flow.info.run_id, "loss")
    assert sorted((each.step, each.value) for each in history) == [*losses.items()]
    assert (flow.info.run_name, flow.info.status) == ("smoke-sft/sft", "FINISHED")
    token = json.loads((run / "run.json").read_text())["stages"]["sft"]["token"]
    files = sorted(tmp_path.glob(f"wandb/offline-run-*/run-{token}.wandb"))
    assert len(files) == 2
    assert repr(logged[-1]["loss"]).encode() in files[-1].read_bytes()


def test_a_tracker_that_is_down_stops_no_training(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{reserve_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    said = refine(*command(tmp_path / "run", "report_to=mlflow")).stderr
    assert "Warning: report_to: mlflow has failed" in said
    assert (tmp_path / "run/sft/model/config.json").is_file()
