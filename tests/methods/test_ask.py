import pytest

from refine_core.context import Context
from refine_core.generation.generator import Completion
from refine_core.generation.local import LocalGenerator
from refine_core.methods.base import ask_model
from refine_core.methods.registry import load_method
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.storage.workspace import Workspace
from tests.helpers import call, job_of, trace


@pytest.mark.parametrize(
    ("temperature", "ends_at", "answer"), [(0.6, 0, "0"), (0.6, 1, "1"), (0.6, 9, "3"), (0, 1, "0")]
)
def test_a_sampled_answer_that_is_cut_off_is_tried_again(
    tmp_path, monkeypatch, capsys, temperature, ends_at, answer
):
    def generate(self, prompts, sampling):
        return [Completion(str(sampling.seed), truncated=sampling.seed < ends_at)]

    monkeypatch.setattr(LocalGenerator, "generate", generate)
    job = job_of("sft", audit={"temperature": temperature})
    assert ask_model(Context(job, tmp_path, "base"), "Sum?") == answer
    assert ("Warning: The answer was cut off" in capsys.readouterr().err) == (int(answer) < ends_at)


@pytest.mark.parametrize(("variant", "answer"), [("full", trace()), ("plain", "4")])
def test_only_a_six_block_run_insists_on_six_blocks(tmp_path, monkeypatch, variant, answer):
    replies = iter(["4", trace()])
    monkeypatch.setattr(LocalGenerator, "generate", lambda *_: [Completion(next(replies))])
    context = Context(job_of("refine", variant=variant), tmp_path, "base")
    assert load_method("refine").ask(context, "Sum?") == answer


@pytest.mark.parametrize("option", ["--bad", "--rounds=2", "--interactive", "--endpoint=http://a"])
def test_another_methods_option_is_refused(tmp_path, option):
    stages = {name: StageRecord(state="done") for name in ("sft", "audit")}
    RunRecord.new(job_of("sft"), {}, stages).write(Workspace.at(tmp_path))
    said = call("ask", option, tmp_path, "Sum?", code=2).stderr
    assert f"`method: sft` has no such option. Leave out {option.partition('=')[0]}." in said


def test_it_asks_for_a_confidence_if_the_audit_does(tmp_path, monkeypatch):
    monkeypatch.setattr(
        LocalGenerator, "generate", lambda _, x, __: [Completion(x[0][0]["content"])]
    )
    job = job_of("grpo", grpo={"rewards": ["calibration"]})
    assert ask_model(Context(job, tmp_path, "base"), "Sum?").startswith("Sum?\n\nAfter your answer")
