import random
from types import SimpleNamespace

import pytest
import torch

from refine_core.context import Context
from refine_core.methods.refiner.method import REFINER
from refine_core.methods.refiner.settings import Loop
from refine_core.methods.refiner.training import loop
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec
from refine_core.storage.workspace import Workspace
from refine_core.training.algorithms import supervised
from refine_core.training.algorithms.supervised import Supervised, count_labels
from refine_core.training.setup import Setup
from tests.helpers import job_of, lines
from tests.methods.refiner.tools import ADD, MATH, G, program
from tests.scripted_server import reply
from tests.training.test_resume import history, stop_after
from tests.training.tools import weights

SHOWN = "Add number0 and number1, and take it number2 times."
DATA = {"train": "builtin:steps", "eval": "builtin:steps", "max_train": 20, "max_eval": 4}


def context_at(folder, stage, **keys):
    (folder / stage).mkdir(parents=True, exist_ok=True)
    job = job_of("refiner", **{"model": "tiny:seq2seq", "precision": "fp32", "data": DATA} | keys)
    return Context(job, Workspace.at(folder), stage)


def run_stage(folder, stage, **keys):
    context = context_at(folder, stage, **keys)
    return next(each for each in REFINER.stages(context.job) if each.name == stage).run(context)


def explored(tries, **how):
    asked = []

    def sample(turn, texts):
        asked.append(texts)
        return [tries[turn]]

    return loop.explore(MATH, [G], Loop(**how), sample, random.Random(0)), asked


def test_three_turns_sum_their_losses_after_two_rounds_of_sampling():
    turns, asked = explored([program(ADD), G.steps])
    assert turns.inputs == [
        [SHOWN],
        [f"{SHOWN} Previous Answer: {program(ADD)} Feedback: A step is missing."],
        [f"{SHOWN} Previous Answer: {G.steps} Feedback: No hint."],
    ]
    assert (asked, turns.exact) == (turns.inputs[:2], [0, 1])
    encoder = SimpleNamespace(labelled=lambda pair: continued([1], [int(pair[1] != G.steps)]))
    rows = loop.rows_of(encoder, [G], turns.inputs)
    logprobs, named = (
        torch.tensor([0.5, 0.25, 0.8]).log(),
        supervised.targets_by_name(rows, count_labels(rows)),
    )
    loss, _ = Supervised(loop.weights_of(Loop())).terms(named, logprobs, count_labels(rows))
    assert loss.item() == pytest.approx(2.302585)


def test_a_right_try_can_get_a_mistake_or_noise():
    for how in ({"perturb_right_tries": 1}, {"noise": 1}):
        turns, _ = explored([G.steps] * 8, turns=9, **how)
        hinted = [text for [text] in turns.inputs[1:] if not text.endswith("No hint.")]
        assert len(hinted) > 4
        assert {G.steps in text for text in hinted} == {"noise" in how}


@pytest.mark.parametrize(("model", "lora"), [("tiny:seq2seq", None), ("tiny:causal", {"r": 2})])
def test_the_loop_resumes_exactly_and_ignores_the_size_of_a_pass(
    tmp_path, monkeypatch, model, lora
):
    def train(name, **more):
        how = {"batch_size": 2, "max_steps": 5, "max_completion_length": 4, "lora": lora} | more
        keys = {"model": model, "loop": how | {"noise": 0.5}, "checkpoint": {"every_steps": 2}}
        context = context_at(tmp_path / name, "loop", audit={"max_tokens": 4}, **keys)
        setup = Setup(context, ModelSpec.of(context.job, model), context.job.loop)
        loop.train_loop(setup, MATH, context.job.loop, [G] * 6, [G])
        return weights(context.folder), history(context.folder)

    whole, logged = train("whole")
    stop_after(monkeypatch, 3, train, "broken")
    resumed, again = train("broken")
    assert (torch.equal(whole, resumed), logged) == (True, again)
    assert logged[0]["loss"] == pytest.approx(sum(logged[0][f"loss/turn_{n}"] for n in (1, 2, 3)))
    one, two = (train(f"{n}", per_device_train_batch_size=n, dropout=False)[1] for n in (1, 2))
    assert one[0]["grad_norm"] == pytest.approx(two[0]["grad_norm"], rel=1e-4)


def test_the_oracle_labels_what_the_generator_and_the_teacher_write(tmp_path, server):
    wrong = program("divide ( number1, number0 )", "add ( #0, 7 )", "add ( #1, 7 )")
    replies = {"g": program("number0"), "t": f"Here:\n{wrong}"}
    server.script = lambda r: reply(replies[r["model"]] if r["seed"] % 4 else "I cannot.")
    models = {k: {"model": k[0], "url": server.url} for k in ("generator", "teacher")}
    made = run_stage(
        tmp_path, "critic_data", critic_data={"written": 1, "second_edit": 1}, **models
    )
    rows = lines(tmp_path / "critic_data/examples.jsonl")
    said = {
        origin: {r["feedback"] for r in rows if r["origin"] == origin}
        for origin in made["examples"]
    }
    assert said["gold"] == {"No hint."}
    assert said["generator"] == {"A step is missing.", "The steps cannot be read."}
    assert all(text.endswith("| There are too many steps.") for text in said["teacher"])
    assert any("|" in text for text in said["rules"])
    assert made["left_out"]["unreadable replies of the teacher"] == 5
    assert len({(MATH.show(row["question"]), row["steps"]) for row in rows}) == len(rows)
    held, trained = (
        {MATH.show(r["question"]) for r in rows if r["held_out"] is x} for x in (True, False)
    )
    shown = {
        MATH.show(row["question"]) for row in lines(tmp_path / "critic_data/demonstrations.jsonl")
    }
    assert (bool(held), held & trained, shown <= trained) == (True, set(), True)


def test_critic_data_with_few_mistakes_gets_a_warning(tmp_path, server, capsys):
    server.script = lambda r: reply(program("number0") if r["seed"] < 3 else "I cannot.")
    keys = {"teacher": {"model": "t", "url": server.url}}
    how = {"perturbed": 0, "tries": 0, "written": 1}
    run_stage(tmp_path, "critic_data", critic_data=how, **keys)
    assert "19 of 22 examples have no mistake" in capsys.readouterr().err
