import json
import re

import pytest
import torch

from refine_core import InputError
from refine_core.audit.report.tables import cell
from refine_core.audit.stats.intervals import Metric
from refine_core.config.environment import SERVER_PATIENCE
from refine_core.errors import TransientError
from refine_core.generation.generator import Completion
from refine_core.generation.local import TokenGenerator
from refine_core.training.algorithms.distill import DistillLoss
from tests.helpers import call, jsonl, lines, report, sets
from tests.methods.distill.tools import as_vllm, job_for, run_stages, saved
from tests.scripted_server import fault, reply
from tests.training.test_resume import history, stop_after
from tests.training.tools import weights

SMOKE = "jobs/smoke/distill.yaml"
SCRIPTED = {
    "right": reply("It is 2."),
    "wrong": reply("It is 3."),
    "long": reply("It is 2, since", "length"),
    "silent": reply(""),
    "huge": fault(400, "too long"),
    "open": reply("Blue"),
}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("teacher"), vocab_size=264)


@pytest.fixture
def scripted(server, tmp_path):
    """A job's keys for a server that only chats."""

    def script(request):
        is_chat = "max_tokens" in request and "messages" in request
        return SCRIPTED[request["messages"][-1]["content"]] if is_chat else fault(404)

    rows = [{"id": x, "question": x, "gold": None if x == "open" else "2"} for x in SCRIPTED]
    server.script, path = script, str(jsonl(tmp_path / "rows.jsonl", rows))
    return {"model": "m", "url": server.url}, {"data": {"train": path, "eval": path}}


def test_the_student_comes_closer_and_a_comparison_pairs_it(tmp_path, teacher):
    job = job_for(teacher, max_steps=12, learning_rate=1e-2)
    run_stages(tmp_path, job, "distill", "audit")
    call("compare", tmp_path / "audit/base", tmp_path / "audit", "--output", tmp_path / "compared")
    before, after, change = (
        report(tmp_path / x)["metrics"]["teacher_kl"] for x in ("audit/base", "audit", "compared")
    )
    assert change["value"] == pytest.approx(after["value"] - before["value"])
    assert change["high"] < 0 < after["value"]
    assert f"KL to the teacher is {after['value']:.3f}" in report(tmp_path / "audit")["verdict"][0]


def test_a_small_but_clear_difference_is_not_shown_as_zero():
    assert cell(Metric(-0.00012, -0.00021, -0.00003, 8)) == "-0.00012 [-0.00021, -3e-05]"
    assert cell(Metric(-0.00012, -0.004, 0.004, 8)) == "0.000 [-0.004, 0.004]"


@pytest.mark.parametrize("more", [{}, {"lora": {}, "lmbda": 0.4, "beta": 0.5, "drop_wrong": False}])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, teacher, monkeypatch, capsys, more):
    job = job_for(teacher, max_steps=5, eval_steps=2, **more)
    whole, broken, trained, loss = tmp_path / "whole", tmp_path / "broken", [], DistillLoss.loss
    for folder in (whole, broken) if more else ():
        (folder / "answers").mkdir(parents=True)
        rows = [{"id": f"train-{i}", "question": "", "gold": None} for i in range(1, 21)]
        jsonl(
            folder / "answers/answers.jsonl", [x | {"response": "ab", "fault": None} for x in rows]
        )

    def noting(self, model, rows, counts):
        trained.extend(rows if torch.is_grad_enabled() else ())
        return loss(self, model, rows, counts)

    monkeypatch.setattr(DistillLoss, "loss", noting)
    run_stages(whole, job, "distill")
    written = [row for row in trained if not row.sampled]
    assert (len(trained), len(written)) == (20, 12 if more else 0)
    assert all(row.labels == 3 and row.student[0][-1] == 257 for row in written)
    stop_after(monkeypatch, 3, run_stages, broken, job, "distill")
    run_stages(broken, job, "distill")
    assert "resuming after step 2" in capsys.readouterr().err
    assert history(broken / "distill") == history(whole / "distill")
    assert torch.equal(weights(broken / "distill"), weights(whole / "distill"))


def test_only_whole_answers_are_taught_and_the_others_counted(tmp_path, scripted, server):
    job = job_for(*scripted, mode="answers", max_steps=1, eval_size=0)
    faults = {"cut off": 1, "empty": 1, "refused": 1}
    assert run_stages(tmp_path, job, "answers")["faults"] == faults | {"wrong": 1}
    assert lines(tmp_path / "answers/answers.jsonl")[2]["fault"] == "cut off"
    summary = run_stages(tmp_path, job, "distill")
    assert (summary["sequences"], summary["dropped"]) == (2, faults | {"wrong": 1})
    run_stages(tmp_path, job, "answers")
    assert len(server.requests) == 6
    job = job_for(*scripted, mode="answers", max_steps=1, eval_size=0, drop_wrong=False)
    assert run_stages(tmp_path, job, "distill")["sequences"] == 3


def test_the_audit_of_any_teacher_has_agreement_and_says_why_no_kl(
    tmp_path, scripted, server, monkeypatch
):
    job = job_for(*scripted, mode="answers", max_steps=1, eval_size=0)
    run_stages(tmp_path, job, "answers", "distill")
    said = {"right": "So 2.0", "wrong": "It is 2.", "open": "blue"}

    def generate(self, prompts, *_):
        return [Completion(said.get(prompt[-1]["content"], "No idea")) for prompt in prompts]

    monkeypatch.setattr(TokenGenerator, "generate", generate)
    run_stages(tmp_path, job, "audit")
    found = report(tmp_path / "audit")
    shown = {name: (x["value"], x["n"]) for name, x in found["metrics"].items()}
    assert shown["teacher_agreement"] == (pytest.approx(2 / 3), 3)
    assert shown["teacher_loss"][1] == 4
    assert "gives no log-probabilities" in found["metrics"]["teacher_kl"]["reason"]
    assert "teacher_agreement leaves out 3 of 6" in json.dumps(found)
    assert sum("max_tokens" in each for each in server.requests) == 12
    server.script = lambda _: fault(403)  # As a gateway may, for a route that it does not know.
    run_stages(tmp_path, job, "audit")
    assert "scored no tokens" in report(tmp_path / "audit")["metrics"]["teacher_kl"]["reason"]


def test_a_teacher_whose_answers_are_all_cut_off_trains_nothing(tmp_path, server):
    server.script = lambda _: reply("It is", "length")
    job = job_for({"model": "m", "url": server.url}, mode="answers")
    with pytest.raises(InputError, match=r"\(20 cut off\).*Raise max_completion_length"):
        run_stages(tmp_path, job, "answers", "distill")
    assert not (tmp_path / "distill/model").exists()


def test_an_outage_is_waited_for_and_a_long_one_loses_no_step(
    tmp_path, teacher, server, monkeypatch, capsys
):
    healthy, scored, fails = as_vllm(teacher), [], range(0)

    def script(request):
        scored.extend([1] * ("prompt_logprobs" in request))
        return fault(503) if len(scored) in fails and "prompt" in request else healthy(request)

    server.script = script
    job = job_for({"model": "m", "url": server.url, "retries": 0, "concurrency": 1}, eval_size=0)
    fails = range(3, 4)
    run_stages(tmp_path / "whole", job, "distill")
    assert "The teacher gives no answer. Waiting" in capsys.readouterr().err
    monkeypatch.setenv(SERVER_PATIENCE, "0.1")
    fails = range(len(scored) + 7, 10**6)  # After the probe, and the first step's four rows.
    with pytest.raises(TransientError, match="gave no answer"):
        run_stages(tmp_path / "broken", job, "distill")
    fails = range(0)
    run_stages(tmp_path / "broken", job, "distill")
    assert "resuming after step 1" in capsys.readouterr().err
    assert torch.equal(*(weights(tmp_path / x / "distill") for x in ("whole", "broken")))


def check(tmp_path, *keys, code=2):
    return call("check", SMOKE, *sets(f"output={tmp_path / 'run'}", *keys), code=code).stderr


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"added": ["<new>"]}, "only the teacher has '<new>' as token 258.*`mode: answers`"),
        ({"max_position_embeddings": 32}, "the teacher reads 32. Shorten or remove"),
    ],
)
def test_the_check_refuses_a_local_teacher_that_cannot_score(tmp_path, keys, said):
    folder = saved(tmp_path / "teacher", vocab_size=264, **keys)
    assert re.search(said, check(tmp_path, f"teacher.model={folder}"))
    check(tmp_path, f"teacher.model={folder}", "distill.mode=answers", code=0)


@pytest.mark.parametrize(
    ("key", "answer", "said"),
    [
        ("add_generation_prompt", fault(404), "gives no log-probabilities.*Serve it with vLLM"),
        ("prompt_logprobs", reply("ok"), "did not answer /completions as vLLM does"),
        ("tokens", (200, {}, {"prompt": "other"}), "another vocabulary.*tokens 0 to 257 differ"),
    ],
)
def test_the_check_refuses_a_server_that_cannot_score(tmp_path, teacher, server, key, answer, said):
    healthy = as_vllm(teacher)
    server.script = lambda request: answer if key in request else healthy(request)
    assert re.search(said, check(tmp_path, "teacher.model=m", f"teacher.url={server.url}"))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["model=tiny:seq2seq"], "needs a causal one"),
        (["teacher.model=tiny:seq2seq"], "teacher: tiny:seq2seq is an encoder-decoder model"),
        (["distill.mode=answers", "distill.beta=0.5"], "beta is for `mode: on_policy`"),
        (["distill.drop_wrong=false"], "drop_wrong is for the teacher's answers"),
        (["distill.soft_punish_cache=2"], "unknown key 'soft_punish_cache'"),
    ],
)
def test_the_check_refuses_settings_that_cannot_work(tmp_path, keys, said):
    assert said in check(tmp_path, *keys)


def test_a_served_teacher_takes_only_the_reverse_kl(server):
    with pytest.raises(InputError, match=r"distill\.beta must be 1 with a served teacher"):
        job_for({"model": "m", "url": server.url}, beta=0.5)
