import pytest
import torch

from refine_core.training.monitor import Monitor
from tests.helpers import lines
from tests.training.tools import grpo, sft, weights

JOB = {"checkpoint": {"every_steps": 2, "keep": 2}}
# In each case an epoch has five steps or batches of completions, and the stop falls in the second.
CASES = {
    "sft": (sft, {"batch_size": 4, "max_steps": 12}, 8),
    "sft-lora": (sft, {"batch_size": 4, "max_steps": 12, "lora": {"lora_dropout": 0.3}}, 8),
    "grpo": (grpo, {"max_steps": 12, "beta": 0.05}, 8),
    "grpo-lora": (grpo, {"max_steps": 18, "num_iterations": 2, "lora": {}, "beta": 0.05}, 14),
}


class Killed(BaseException):
    pass


def stop_after(monkeypatch, step, train, *arguments, **settings):
    on_log = Monitor.on_log

    def dying(self, args, state, control, **kwargs):
        on_log(self, args, state, control, **kwargs)
        if state.global_step == step:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Monitor, "on_log", dying)
        train(*arguments, **settings)


def history(folder):
    return [
        {k: v for k, v in m.items() if k != "step_time"} for m in lines(folder / "metrics.jsonl")
    ]


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, capsys, case):
    train, settings, saved = CASES[case]
    settings = settings | {"job": JOB, "learning_rate": 3e-3, "eval_steps": 3}
    train(tmp_path / "whole", **settings)
    stop_after(monkeypatch, saved + 1, train, tmp_path / "broken", **settings)
    train(tmp_path / "broken", **settings)
    assert f"resuming after step {saved}" in capsys.readouterr().err
    whole, broken = (tmp_path / name / train.__name__ for name in ("whole", "broken"))
    assert history(broken) == history(whole)
    assert lines(broken / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert torch.equal(weights(broken), weights(whole))
    assert len(list((broken / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("damage", ["manifest.json", "optimizer.pt"])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, monkeypatch, capsys, damage):
    settings = {"job": JOB, "batch_size": 4, "max_steps": 6}
    stop_after(monkeypatch, 5, sft, tmp_path, **settings)
    path = tmp_path / "sft/checkpoints/step-4" / damage
    path.write_bytes(path.read_bytes()[:-9])
    with (tmp_path / "sft/metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "lo')
    sft(tmp_path, **settings)
    messages = capsys.readouterr().err
    assert "Passing over the checkpoint" in messages
    assert "resuming after step 2" in messages
    assert [m["step"] for m in history(tmp_path / "sft")] == [1, 2, 3, 4, 5, 6]
