import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import refine_core as refine
from refine_core.signals import Grace, saving_on_interrupt, shielding_children
from tests.helpers import ROOT, call, template
from tests.real.conftest import bucket, minio  # noqa: F401

SCRIPT = '''
import os, sys
import refine_core as refine

print("The script has started.")
NOTES = []

async def note(text: str) -> str:
    """Keep a note.

    Args:
        text: What to keep.
    """
    NOTES.append(text)
    return "kept"

class Game:
    def reset(self, level, **_):
        self.level = level
        return f" Level {level}."

    def get_reward(self):
        return self.level

def length(completions, environments, **_):
    assert all(isinstance(each, Game) for each in environments)
    return [len(own[-1]["content"]) for own in completions]

job = {
    "name": "game", "method": "grpo", "model": "tiny:causal", "output": sys.argv[1],
    "chat_template": sys.argv[2],
    "data": [{"prompt": f"Play {n}.", "level": n % 3} for n in range(40)],
    "scorer": lambda completions, level, **_: [x > 0 for x in level],
    "grpo": {"rewards": length, "environment": Game, "tools": [note], "batch_size": 4,
             "num_generations": 2, "max_steps": 2, "max_completion_length": 8, "eval_size": 0},
    "audit": {"max_tokens": 8, "hacking": False,
              "metrics": {"one": lambda gold, **_: [1] * len(gold)}},
}
print(refine.run_job(job))
'''


class Trap:
    """A metric that leaves a mark wherever it is unpickled."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        def load(mark):
            mark.touch()
            return lambda completions, **_: [1] * len(completions)

        return load, (self.mark,)

    def __call__(self): ...


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    job = {
        "name": "t",
        "method": "sft",
        "model": "tiny:causal",
        "output": folder / "<script>run",
        "data": [{"question": f"Colour {n}?", "answer": "red"} for n in range(40)],
        "sft": {"batch_size": 4, "max_steps": 2},
        "audit": {
            "max_tokens": 4,
            "temperature": 0,
            "metrics": Trap(folder / "mark"),
            "gates": ["accuracy>=0.9", "Trap>=0.1"],
        },
    }
    with pytest.raises(refine.GateError, match=r"accuracy>=0\.9 failed") as caught:
        refine.train(job)
    return job, caught.value.result


@pytest.mark.real
def test_a_failed_gate_raises_and_keeps_the_result(failed):
    job, result = failed
    assert (result.passed, [gate.passed for gate in result.gates]) == (False, [False, True])
    assert result.metrics["accuracy"].low == 0 < result.metrics["accuracy"].high
    assert result.verdict.startswith("1 of 2 gates failed.\nFAILED accuracy>=0.9")
    assert (result.model, [*result.stages]) == (job["output"] / "sft/model", ["sft", "audit"])
    assert result.report.is_file()
    with pytest.raises(refine.GateError):
        refine.run_job(job)
    assert refine.run_job(job | {"audit": job["audit"] | {"gates": []}}) == job["output"]
    assert refine.load_run(job["output"]).passed


@pytest.mark.real
def test_without_the_check_a_failed_gate_is_logged(failed, capsys):
    job, first = failed
    assert refine.train(job, check=False).metrics == first.metrics
    assert "Warning: The gate accuracy>=0.9 failed" in capsys.readouterr().err


@pytest.mark.real
def test_opening_a_run_unpickles_nothing_and_imports_no_torch(failed):
    job, result = failed
    (mark := job["output"].with_name("mark")).unlink()
    program = (
        "import sys, refine_core; r = refine_core.load_run(sys.argv[1]); "
        "print(r.metrics, r.job, r.model, r.stages, r, r._repr_html_(), 'torch' in sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, result.location], text=True)
    assert shown.startswith(str(result.metrics)) and shown.endswith("False\n")
    assert not mark.exists()


@pytest.mark.real
def test_a_result_shows_its_figures_and_keeps_text_as_text(failed):
    _, result = failed
    assert "<script>" in repr(result) and "<script>" not in result._repr_html_()
    for shown in (repr(result), result._repr_html_()):
        assert "1 of 2 gates failed." in shown and "0.000 [0.000, " in shown


@pytest.mark.real
def test_the_model_loads_and_answers_as_the_command_does(failed):
    _, result = failed
    model, tokenizer = result.load_model()
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt")
    assert model(**ids.to(model.device)).logits.isfinite().all()
    assert f"{result.ask('Hi')}\n" == call("ask", result.location, "Hi").stdout
    with pytest.raises(refine.InputError, match=r"no such option. Leave out --rounds"):
        result.ask("Hi", rounds=2)
    with pytest.raises(refine.InputError, match=r"no model of a stage 'stf'. Did you mean 'sft'"):
        result.model_of("stf")


@pytest.mark.real
def test_an_export_has_the_failed_gate_on_its_card_and_nothing_of_the_program(failed, tmp_path):
    _, result = failed
    folder = tmp_path / "export"
    assert result.export(folder, dtype="bf16") == str(folder)
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    card = (folder / "README.md").read_text()
    assert "1 of 2 gates failed" in card and "from-python" not in card
    with pytest.raises(refine.InputError, match="Did you mean 'bf16'"):
        result.export(tmp_path / "other", dtype="bfloat16")


@pytest.mark.real
@pytest.mark.exhaustive
def test_the_pages_first_example_runs_also_on_two_ranks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PET_NPROC_PER_NODE", "2")
    example = (ROOT / "docs/python.md").read_text().split("```python")[1].split("```")[0]
    exec(re.sub('HuggingFaceTB/[^"]+', "tiny:causal", example), {"__name__": "__main__"})
    assert "The scorer is is_short." in capsys.readouterr().out


@pytest.mark.real
def test_changed_rows_are_refused_with_the_advice_in_python(failed):
    job, _ = failed
    with pytest.raises(refine.InputError, match=r"content of data\.train has changed") as caught:
        refine.train(job | {"data": job["data"][1:]})
    assert caught.value.__notes__ == ["In Python, that is redo='sft'."]


@pytest.mark.real
def test_a_result_gives_no_model_but_its_own(failed, tmp_path):
    result = refine.load_run(run := shutil.copytree(failed[1].location, tmp_path / "copy"))
    record = json.loads((run / "run.json").read_text())
    record["stages"]["sft"] |= {"token": "another", "state": "stopped"}
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(refine.InputError, match="has been redone since"):
        result.load_model()
    with pytest.raises(refine.InputError, match="has not finished its stage sft"):
        refine.load_run(run)


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_scripts_run_goes_on_elsewhere_without_the_script(tmp_path, monkeypatch, request, place):
    output = request.getfixturevalue("bucket").uri("game") if place == "s3" else tmp_path / "game"
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, script, output, template("qwen3")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("The script has started.") == 1
    script.unlink()
    monkeypatch.setenv("REFINE_SCRATCH", str(tmp_path / "another machine"))
    if place == "folder":
        output = output.rename(tmp_path / "moved")
    first = refine.load_run(output)
    assert first.metrics["one"].value == 1
    assert (first.model / "config.json").is_file()
    assert first.ask("Play.", row={"level": 2}).endswith("reward: 2")
    assert "reward: 1" in call("ask", output, "Play.", "--row", '{"level": 1}').stdout
    assert refine.train(first.job, redo="audit").metrics == first.metrics
    assert "grpo: already done" in call("run", f"{output}/run.json").stderr


@pytest.mark.real
@pytest.mark.exhaustive
def test_a_pipeline_takes_rows_and_functions_and_a_stages_gate_keeps_its_result(tmp_path):
    def run(gates, scale, **how):
        def length(completions, **_):
            return [scale * len(own[-1]["content"]) for own in completions]

        steps = {"batch_size": 4, "max_steps": 2}
        pairs = [{"prompt": f"Say {n}.", "chosen": "yes", "rejected": "no"} for n in range(20)]
        prompts = [{"prompt": f"Count to {n}.", "answer": "one"} for n in range(24)]
        rm = {"data": {"train": pairs[4:], "eval": pairs[:4]}, "audit": {"gates": gates}}
        rl = {"data": prompts[4:], "rewards": [length, {"model": "stage:rm"}], "eval_size": 0}
        rl |= {"num_generations": 2, "max_completion_length": 4}
        job = {
            "name": "t",
            "model": "tiny:causal",
            "output": tmp_path,
            "data": {"eval": prompts[:4]},
            "stages": [
                {"name": "rm", "kind": "reward_model"} | steps | rm,
                {"name": "rl", "kind": "grpo"} | steps | rl,
            ],
            "audit": {"max_tokens": 4, "hacking": False, "max_calibration": 0},
        }
        return refine.train(job, **how)

    with pytest.raises(refine.GateError) as caught:
        run(["accuracy>=1"], 1)
    early = caught.value.result
    assert (early.passed, early.model) == (False, tmp_path / "rm/model")
    assert repr(early).startswith("rm.audit: The gate failed.")
    assert early.load_model()[0].config.num_labels == 1
    result = run([], 1)
    assert (result.passed, result.model) == (True, tmp_path / "rl/model")
    assert isinstance(result.ask("Count."), str)
    assert refine.load_run(tmp_path, "rm").metrics == early.metrics
    with pytest.raises(refine.InputError, match="The stage rl in"):
        run([], 2)
    assert run([], 2, redo="rl").model_of("rm") == early.model
    with pytest.raises(refine.InputError, match=r"stage rl .* has been redone"):
        result.load_model()


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0)


@pytest.fixture
def interruptible():
    """A shell starts a background command with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_the_first_interrupt_asks_for_a_stop_and_the_second_is_one(interruptible):
    grace, reached = Grace(600, lambda: None), []
    with pytest.raises(KeyboardInterrupt), saving_on_interrupt(), grace.running():
        interrupt()
        reached.append(grace.requested)
        interrupt()
        reached.append("on")
    assert reached == [True]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupt_spares_children_only_where_it_saves(interruptible):
    def status():
        program = "import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), 2)"
        with shielding_children():
            return subprocess.call([sys.executable, "-S", "-c", program])

    with saving_on_interrupt():
        assert status() == 0
    assert status() == -signal.SIGINT
