import json
import re
import resource
import signal
import threading

import pytest
import torch

from refine_core import InputError, RefineError, StoppedError
from refine_core.generation import decoding
from refine_core.training.checkpoints import saving
from refine_core.training.checkpoints.store import CheckpointStore
from refine_core.training.logs.logger import MetricsLogger
from tests.helpers import lines
from tests.training.tools import grpo, on_each_step, ppo, sft, weights

JOB = {"checkpoint": {"every_steps": 2, "keep": 2}}
SEQ2SEQ = {"model": "tiny:seq2seq"}
PPO = {"max_steps": 7, "num_ppo_epochs": 2, "num_mini_batches": 2, "normalization_samples": 9}
PPO |= {"reward": "low_bytes"}
# In each case the stop falls after the first epoch.
CASES = {
    "sft": (sft, {"batch_size": 4, "max_steps": 12}, 8),
    "sft-lora": (sft, {"batch_size": 4, "max_steps": 12, "lora": {"lora_dropout": 0.3}}, 8),
    "grpo": (grpo, {"max_steps": 12, "beta": 0.05}, 8),
    "grpo-lora": (grpo, {"max_steps": 18, "num_iterations": 2, "lora": {}, "beta": 0.05}, 14),
    "ppo": (ppo, PPO, 4),
    "ppo-lora": (ppo, PPO | {"lora": {}}, 4),
    "ppo-seq2seq": (ppo, PPO | {"job": JOB | SEQ2SEQ}, 4),
    "sft-seq2seq": (sft, {"batch_size": 4, "max_steps": 12, "job": JOB | SEQ2SEQ}, 8),
}


class Killed(BaseException):
    pass


def stop_after(monkeypatch, step, train, *arguments, **settings):
    record = MetricsLogger.record

    def dying(self, metrics):
        record(self, metrics)
        if self.step == step:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(MetricsLogger, "record", dying)
        train(*arguments, **settings)


def history(folder):
    return [
        {k: v for k, v in m.items() if k != "step_time"} for m in lines(folder / "metrics.jsonl")
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, capsys, case):
    train, settings, saved = CASES[case]
    settings = {"job": JOB, "learning_rate": 3e-3, "eval_steps": 3} | settings
    train(tmp_path / "whole", **settings)
    stop_after(monkeypatch, saved + 1, train, tmp_path / "broken", **settings)
    train(tmp_path / "broken", **settings)
    assert f"resuming after step {saved}" in capsys.readouterr().err
    whole, broken = (tmp_path / name / train.__name__ for name in ("whole", "broken"))
    assert history(broken) == history(whole)
    assert lines(broken / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert torch.equal(weights(broken), weights(whole))
    assert len(list((broken / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("damage", ["manifest.json", "the largest file"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, monkeypatch, capsys, damage):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 5, sft, tmp_path, **settings)
    files = [path for path in (tmp_path / "sft/checkpoints/step-4").rglob("*") if path.is_file()]
    path = max(files, key=lambda path: (path.name == damage, path.stat().st_size))
    path.write_bytes(path.read_bytes()[:-9])
    with (tmp_path / "sft/metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    sft(tmp_path, **settings)
    messages = capsys.readouterr().err
    assert re.search(
        rf"Passing over the checkpoint \S+step-4: \S*{path.name} is .*damaged", messages
    )
    assert "resuming after step 2" in messages
    assert [m["step"] for m in history(tmp_path / "sft")] == [1, 2, 3, 4, 5, 6]


def steps_in(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/*/manifest.json"))


@pytest.mark.parametrize(
    ("batch", "saved"), [(4, 3), (5, 4), (9, 7)], ids=["rollout", "evaluation", "last-evaluation"]
)
def test_sigterm_within_sampling_saves_the_steps_before_it(tmp_path, monkeypatch, batch, saved):
    """Batches 5 and 9 are evaluations. Each stop leaves averages that are not logged yet."""
    settings = {"max_steps": 7, "eval_steps": 4, "logging_steps": 2, "learning_rate": 3e-3}
    settings["max_completion_length"] = 12
    grpo(tmp_path / "whole", **settings)
    batches, passes = [], []

    def decode(*arguments):
        batches.append(arguments)
        if len(batches) == batch:
            signal.raise_signal(signal.SIGTERM)
            arguments[0].register_forward_hook(lambda *_: passes.append(1))
        return decoding.decode(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr("refine_core.generation.local.decode", decode)
        grpo(tmp_path / "broken", **settings)
    whole, broken = tmp_path / "whole/grpo", tmp_path / "broken/grpo"
    assert (steps_in(broken), len(passes)) == ([saved], 2)  # For the prompts, and for one token.
    grpo(tmp_path / "broken", **settings)
    assert [line["step"] for line in history(broken)] == [2, 4, 6, 7]
    assert history(broken) == history(whole)
    assert lines(broken / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert torch.equal(weights(broken), weights(whole))


def test_sigterm_between_two_iterations_on_a_batch_waits_for_the_last_one(tmp_path, monkeypatch):
    record = MetricsLogger.record

    def stopping(self, metrics):
        record(self, metrics)
        if self.step == 3:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(MetricsLogger, "record", stopping)
    with pytest.raises(StoppedError):
        grpo(tmp_path, max_steps=8, num_iterations=2, eval_steps=3)
    assert steps_in(tmp_path / "grpo") == [4]
    assert "eval_reward" in history(tmp_path / "grpo")[2]


def test_old_checkpoints_stay_until_a_newer_one_is_whole(tmp_path, monkeypatch, capsys):
    settings = {"job": {"checkpoint": {"every_steps": 2, "keep": 1}}, "batch_size": 4}
    commit = CheckpointStore.commit

    def failing(self, receipts, keep):
        if receipts[0].step == 4:
            raise OSError("scripted")
        commit(self, receipts, keep)

    with (
        monkeypatch.context() as patch,
        pytest.raises(RefineError, match="Earlier ones are intact"),
    ):
        patch.setattr(CheckpointStore, "commit", failing)
        sft(tmp_path, max_steps=30, **settings)
    assert steps_in(tmp_path / "sft") == [2]
    sft(tmp_path, max_steps=30, **settings)
    assert int(re.search(r"resuming after step (\d+)", capsys.readouterr().err)[1]) >= 4
    assert steps_in(tmp_path / "sft") == [28]


def test_a_write_that_fails_is_explained_and_spoils_no_checkpoint(tmp_path, monkeypatch):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 3, sft, tmp_path, **settings)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, before[1]))
    try:
        with pytest.raises(RefineError, match=r"Cannot write .*step-4.*Free some disk space"):
            sft(tmp_path, **settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert steps_in(tmp_path / "sft") == [2]
    assert not list(tmp_path.glob("sft/.trainer/*/*"))
    assert sft(tmp_path, **settings)["steps"] == 6


def test_a_loss_that_is_not_a_number_is_never_saved(tmp_path):
    job = {"checkpoint": {"every_steps": 1}}
    with pytest.raises(RefineError, match=r"at step (\d).*--redo sft.*is intact") as raised:
        sft(tmp_path, job=job, learning_rate=1e30, max_steps=9, logging_steps=50)
    failed = int(re.search(r"at step (\d)", str(raised.value))[1])
    assert steps_in(tmp_path / "sft")[-1] == failed - 1


def test_a_checkpoint_of_a_newer_format_is_not_deleted(tmp_path, monkeypatch):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 3, sft, tmp_path, **settings)
    (tmp_path / "sft/checkpoints/step-2/manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer Refine"):
        sft(tmp_path, **settings)
    assert steps_in(tmp_path / "sft") == [2]


def test_sigterm_while_the_last_checkpoint_is_still_being_hashed(tmp_path, monkeypatch):
    flush, real_seal, last_is_written = saving.flush, saving.Saver._seal, threading.Event()

    def slow_flush(path):
        if threading.current_thread() is not threading.main_thread():
            last_is_written.wait()
        flush(path)

    def seal(self, step):
        if step == 3:
            last_is_written.set()
        return real_seal(self, step)

    monkeypatch.setattr(saving, "flush", slow_flush)
    monkeypatch.setattr(saving.Saver, "_seal", seal)
    stopping = on_each_step(lambda step, _: step == 2 and signal.raise_signal(signal.SIGTERM))
    with stopping, pytest.raises(StoppedError):
        sft(tmp_path, job=JOB, batch_size=4, max_steps=6)
    stored = [tmp_path / f"sft/checkpoints/step-{step}/manifest.json" for step in (2, 3)]
    second, third = (json.loads(path.read_text())["files"] for path in stored)
    assert second.keys() == third.keys()
    sft(
        tmp_path / "whole",
        job={"checkpoint": {"every_steps": 1, "keep": 9}},
        batch_size=4,
        max_steps=6,
    )
    for path, files in zip(stored, (second, third), strict=True):
        name = max(files, key=lambda name: files[name]["size"])
        whole = tmp_path / "whole" / path.parent.relative_to(tmp_path) / name
        assert (path.parent / name).read_bytes() == whole.read_bytes()
