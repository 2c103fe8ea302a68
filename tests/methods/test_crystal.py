import json
import math
from collections import Counter
from dataclasses import replace
from typing import get_args

import pytest
import torch

from refine_core import InputError
from refine_core.context import Context
from refine_core.data.records import Choices
from refine_core.generation.loading import load_chat
from refine_core.methods.crystal import feedback, imitation, reasoner
from refine_core.methods.crystal.formulas import Shape
from refine_core.methods.crystal.method import CRYSTAL, divide
from refine_core.methods.crystal.prompts import Prompts
from refine_core.models.loading import ModelSpec, load_model
from refine_core.runs.checks.preflight import check_inputs
from refine_core.runs.record import RunRecord
from refine_core.storage.workspace import Workspace
from refine_core.training.best import Best
from tests.helpers import job_of, jsonl, lines, refine, report, sets
from tests.scripted_server import reply
from tests.training.test_resume import stop_after
from tests.training.tools import weights

COLD = Choices(1, "Which is cold?", ("ice", "fire"), 0, passage="It is winter.")
QUESTIONS = [Choices(i, f"{i}?", ("no", "yes", "so")[: 2 + i % 2], i % 2) for i in range(24)]
SEQ2SEQ = ModelSpec("tiny:seq2seq", precision="fp32")
SMALL = {"batch_size": 4, "learning_rate": 3e-3}
PPO = SMALL | {"max_steps": 4, "ppo_steps": 2, "reasoning_steps": 2, "num_ppo_epochs": 2}
PPO |= {"max_completion_length": 6, "normalization_samples": 8}


def context_at(folder, stage, **keys):
    (folder / stage).mkdir(parents=True, exist_ok=True)
    job = job_of("crystal", **{"model": SEQ2SEQ.name, "precision": "fp32"} | keys)
    return Context(job, Workspace.at(folder), stage)


def stage_two(folder, job=None, **settings):
    context = context_at(folder, "ppo", ppo=PPO | settings, **job or {})
    spec = ModelSpec.of(context.job, context.job.model)
    summary = feedback.train_feedback(context, spec, QUESTIONS[:20], QUESTIONS[20:])
    return summary, lines(folder / "ppo/metrics.jsonl")


def test_the_three_inputs():
    prompts = Prompts(chat := load_chat(SEQ2SEQ), 256)
    q = r"Which is cold? \n (A) ice (B) fire \n It is winter."
    assert chat.decode(prompts.introspection(COLD)) == rf"{q} \n Knowledge:<|im_end|>"
    assert chat.decode(prompts.reasoning(COLD)) == rf"{q} \n Answer:<|im_end|>"
    ids, labels = prompts.answered(COLD, "Ice is.")
    assert chat.decode(ids) == rf"{q} \n Knowledge: Ice is. \n Answer:<|im_end|>A<|im_end|>"
    assert labels[-3:] == [-100, *ids[-2:]]
    cut_off = chat.encode("Ice is")
    assert prompts.statement(cut_off) == prompts.statement([*cut_off, chat.end_of_turn]) == "Ice is"


def test_a_long_question_loses_its_passage_and_then_its_start_but_no_choice():
    prompts = Prompts(load_chat(SEQ2SEQ), 100)
    long_passage = replace(COLD, passage="First. " + "word " * 99)
    long_stem = replace(long_passage, question="word " * 99 + COLD.question)
    assert prompts.text(long_passage).startswith(r"Which is cold? \n (A) ice (B) fire \n First. w")
    assert prompts.text(long_stem).endswith(r"word Which is cold? \n (A) ice (B) fire")
    assert all(95 < len(prompts.text(each)) <= 100 for each in (long_passage, long_stem))
    assert prompts.count_shortened([COLD, long_passage, long_stem]) == 2


def test_one_pass_scores_all_choices_and_a_repeated_statement_is_read_once():
    model, prompts, read = load_model(SEQ2SEQ, chat := load_chat(SEQ2SEQ)), Prompts(chat, 256), []
    cases = [(COLD, "Ice."), (QUESTIONS[1], ""), (COLD, "Ice.")]
    hook = model.encoder.register_forward_hook(lambda _, __, output: read.append(len(output[0])))
    found = reasoner.score_choices(model, prompts, cases)
    hook.remove()
    assert (read, [*map(len, found)], found[0]) == ([2], [2, 3, 2], found[2])
    logits = model(
        torch.tensor([prompts.reasoning(COLD, "Ice.")]), labels=torch.tensor([[0]])
    ).logits
    assert found[0] == pytest.approx(logits[0, 0, chat.encode("AB")].tolist(), abs=1e-5)


def test_letters_of_several_tokens_are_scored_by_their_sum():
    model, prompts = load_model(SEQ2SEQ, chat := load_chat(SEQ2SEQ)), Prompts(chat, 256)
    prompts.letters = [chat.encode(f" {letter}") for letter in "AB"]
    asked = torch.tensor([prompts.reasoning(COLD)])
    expected = [
        -2 * model(asked, labels=torch.tensor([ids])).loss.item() for ids in prompts.letters
    ]
    assert reasoner.score_choices(model, prompts, [(COLD, "")]) == [
        pytest.approx(expected, abs=1e-4)
    ]


def test_the_explanation_is_the_winning_statement_with_or_without_the_bare_voter():
    thought = reasoner.Thought(COLD, ["weak", "strong"], [[0, 1], [3, 0]], bare=[0, 9])
    (decision, said), (overruled, none) = (thought.decide("max", votes) for votes in (False, True))
    assert (decision.choice, said, overruled.choice, none) == (0, "strong", 1, "")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["P", "P", "R", "R"]),
        ({"ppo_steps": 500, "reasoning_steps": 500}, ["P", "P", "R", "R"]),
        ({"no_knowledge_weight": 0.5, "whiten_rewards": False}, ["P", "P", "RN", "RN"]),
        ({"schedule": "joint", "lora": {}}, ["PR"] * 4),
        ({"schedule": "ppo_only", "job": {"model": "tiny:causal"}}, ["P"] * 4),
    ],
)
def test_each_schedule_has_its_losses(tmp_path, settings, expected):
    _, logged = stage_two(tmp_path, **settings)
    names = {"P": "loss/policy", "R": "loss/reasoning", "N": "loss/no_knowledge"}
    assert ["".join(k for k, name in names.items() if name in line) for line in logged] == expected
    weight = {"loss/policy": 1, "loss/value": 1, "loss/reasoning": 1, "loss/no_knowledge": 0.5}
    for line in logged:
        total = sum(factor * line.get(name, 0) for name, factor in weight.items())
        assert (line["loss"], "reward" in line) == (pytest.approx(total, rel=1e-4), "kl" in line)
    assert [line["step"] for line in logged if "eval_accuracy" in line] == [2, 4]


def test_every_shape_trains(tmp_path):
    firsts = set()
    for shape in get_args(Shape):
        # On random weights, one step of a shape that pays for a changed answer may have no signal.
        own = {"reward_shape": shape, "max_steps": 1, "eval_size": 0, "require_signal": False}
        _, [line] = stage_two(tmp_path / shape, **own)
        assert math.isfinite(line["loss"])
        firsts.add(line["reward"])
    assert len(firsts) >= 7


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_reward_comes_from_the_current_weights_unless_it_is_frozen(
    tmp_path, monkeypatch, frozen, lora
):
    probes = set()

    def probing(model, prompts, cases):
        probes.add(tuple(reasoner.score_choices(model, prompts, [(COLD, "")])[0]))
        return reasoner.score_choices(model, prompts, cases)

    monkeypatch.setattr(feedback, "score_choices", probing)
    stage_two(tmp_path, frozen_reward=frozen, lora=lora, kl_coef=0, schedule="joint")
    assert len(probes) == (1 if frozen else 4)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_the_best_block_is_exported_also_after_a_resume(tmp_path, monkeypatch, lora):
    consider, scores = Best.consider, {2: 0.1, 4: 0.9, 6: 0.5, 8: 0.2}
    monkeypatch.setattr(Best, "consider", lambda own, n, _, m: consider(own, n, scores[n], m))
    settings = {"job": {"checkpoint": {"every_steps": 3}}, "lora": lora, "eval_steps": 1}
    stage_two(tmp_path / "short", max_steps=4, **settings)
    stop_after(monkeypatch, 7, stage_two, tmp_path / "long", max_steps=8, **settings)
    summary, logged = stage_two(tmp_path / "long", max_steps=8, **settings)
    assert (summary["best_step"], summary["eval_reward"]) == (4, logged[3]["eval_reward"])
    assert torch.equal(weights(tmp_path / "long/ppo"), weights(tmp_path / "short/ppo"))


def test_imitation_learns_both_modes_in_turn(tmp_path, capsys):
    """The knowledge follows from the question, and the answer from the knowledge."""
    how = SMALL | {
        "max_steps": 120,
        "introspection_steps": 5,
        "reasoning_steps": 5,
        "eval_samples": 4,
    }
    context = context_at(tmp_path, "imitation", imitation=how, max_knowledge_tokens=5)
    silver = {str(q.id): [("even", "odd")[q.gold]] for q in QUESTIONS} | {"0": [], "2": ["evenly"]}
    summary = imitation.train_imitation(context, SEQ2SEQ, QUESTIONS[:20], QUESTIONS[20:], silver)
    logged = lines(tmp_path / "imitation/metrics.jsonl")
    assert ["loss/knowledge" in line for line in logged[:12]] == [True] * 5 + [False] * 5 + [
        True
    ] * 2
    assert summary["eval_loss"] == min(line.get("eval_loss", 9) for line in logged)
    assert summary["eval_loss"] < 0.2 * logged[4]["eval_loss"]
    assert "1 of 3 statements are cut to max_knowledge_tokens=5" in capsys.readouterr().err


def test_a_teacher_gives_first_lines_and_sees_neither_gold_nor_facts(tmp_path, server, capsys):
    rows = [
        {"question": f"Q{i}?", "choices": ["x", "y"], "answer": 1, "fact1": "SECRET"}
        for i in (1, 2)
    ]
    data = {"train": {"path": str(jsonl(tmp_path / "d.jsonl", rows)), "name": "own"}}
    replies = {0: "Knowledge: Same.\nInput: more", 1: " Same. ", 2: ""}
    server.script = lambda request: reply(replies[request["seed"] % 3])
    examples = [{"question": "Shown?", "knowledge": "Yes.", "source": "own"}]
    keys = {"teacher": {"model": "t", "url": server.url}, "data": data | {"eval": data["train"]}}
    context = context_at(
        tmp_path, "knowledge", knowledge={"samples": 3, "examples": examples}, **keys
    )
    assert CRYSTAL.stages(context.job)[0].run(context)["statements"] == 4
    assert [row["knowledge"] for row in lines(context.folder / "knowledge.jsonl")] == [
        ["Same."] * 2
    ] * 2
    assert "2 replies hold no statement" in capsys.readouterr().err
    [first] = {r["messages"][0]["content"] for r in server.requests if "Q1" in str(r)}
    assert first.endswith(
        "else.\n\nInput: Shown?\nKnowledge: Yes.\n\nInput: Q1? (A) x (B) y\nKnowledge:"
    )
    assert {(r["top_p"], r["temperature"], r["max_tokens"]) for r in server.requests} == {
        (0.5, 1, 64)
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"knowledge": {"source": "teacher"}}, "but the job has none"),
        ({"audit": {"probes": ["hints"]}}, "probes is for models that write"),
        ({"audit": {"gates": ["format_rate>0.5"]}}, "names no metric"),
        ({"audit": {"baselines": ["sft"]}}, "base, imitation, direct"),
        ({"knowledge": {"examples": [{"question": "q", "knowledge": "k", "source": "s"}]}}, "'s'"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        job_of("crystal", **keys)


def test_each_data_set_gives_its_share_of_the_held_out_questions():
    questions = [
        replace(COLD, id=f"{name}/{i}", question=f"{name} {i}", columns={"source": name})
        for name, size in (("small", 200), ("large", 5000), ("tiny", 30))
        for i in range(size)
    ]
    (train, held), (same, fewer) = (divide(questions, 45, used, 0) for used in (45, 6))
    assert Counter(q.columns["source"] for q in held) == {"small": 15, "large": 15, "tiny": 3}
    assert (train, len(train), len(fewer)) == (same, 5230 - 33, 6)
    assert not {q.id for q in train} & {q.id for q in held + fewer}


def test_direct_qa_takes_the_keys_that_it_lacks_from_imitation():
    first = {"batch_size": 8, "max_steps": 9, "introspection_steps": 3}
    direct = job_of("crystal", imitation=first, direct={"learning_rate": 0.5}).direct
    assert (direct.batch_size, direct.max_steps, direct.learning_rate) == (8, 9, 0.5)
    assert not job_of("crystal", imitation=first, direct={"num_train_epochs": 2}).direct.max_steps


def test_naming_a_lone_source_changes_the_audit_alone():
    old, new = (
        job_of("crystal", data={"train": {"path": "builtin:choices", "name": n}}) for n in "ab"
    )
    run, inputs = RunRecord.new(old, check_inputs(old).hashes, {}), check_inputs(new).hashes
    assert [s.name for s in CRYSTAL.stages(new) if run.changes(new, inputs, s)] == ["audit"]


def test_scores_are_not_rounded_to_bf16():
    model = load_model(spec := replace(SEQ2SEQ, precision="bf16"), chat := load_chat(spec))
    with spec.autocast():
        scores = torch.tensor(reasoner.score_choices(model, Prompts(chat, 256), [(COLD, "")]))
    assert (scores != scores.bfloat16()).all()


def test_data_without_knowledge_needs_a_teacher(tmp_path):
    rows = [{"question": f"Q{i}?", "choices": ["x", "y"], "answer": "x"} for i in range(9)]
    with pytest.raises(InputError, match=r"has knowledge\. Add `teacher"):
        check_inputs(job_of("crystal", data={"train": str(jsonl(tmp_path / "d.jsonl", rows))}))


def test_a_mixed_job_from_its_data_to_its_answers(tmp_path, server):
    def source(name, first, count):
        rows = [
            {
                "question": f"{name} {i}?",
                "choices": ["x", "y"],
                "answer": i % 5 % 2,
                "knowledge": "Hm.",
            }
            for i in range(first, first + count)
        ]
        return {"path": str(jsonl(tmp_path / f"{name}{first}.jsonl", rows)), "name": name}

    server.script = lambda request: reply("1" if "one 5" in str(request) else r"\boxed{0}")
    data = {"train": [source("one", 0, 20), source("two", 0, 20)]}
    data["eval"] = [source("one", 50, 2), source("two", 60, 5), source("new", 70, 3)]
    keys = [f"data={json.dumps(data)}", f"judge={{model: j, url: '{server.url}'}}"]
    keys += ["audit.baselines=[imitation, direct]", "audit.gates=mean_accuracy_unseen>0.99"]
    run = tmp_path / "run"
    refine("run", "jobs/smoke/crystal.yaml", "--output", run, *sets(*keys), code=3)
    final = report(run / "audit")
    value = {name: metric["value"] for name, metric in final["metrics"].items()}
    new, one, two = (group["accuracy"]["value"] for group in final["groups"].values())
    assert value["accuracy"] == pytest.approx((2 * one + 5 * two + 3 * new) / 10)
    assert value["mean_accuracy"] == pytest.approx((one + two + new) / 3)
    assert (value["mean_accuracy_seen"], value["mean_accuracy_unseen"]) == ((one + two) / 2, new)
    gain = value["knowledge_fixed_rate"] - value["knowledge_broken_rate"]
    assert [value["knowledge_gain"], value["accuracy"] - value["accuracy_no_knowledge"]] == (
        pytest.approx([gain] * 2)
    )
    assert (value["support_rate"], value["support_unparsed_rate"]) == (0.2, 0)
    assert "states no knowledge" in final["baselines"]["direct"]["knowledge_gain"]["reason"]

    gate = "--gate=mean_accuracy>=-1"
    refine("compare", run / "audit/direct", run, "--output", tmp_path / "versus", gate)
    versus = report(tmp_path / "versus")["metrics"]
    expected = value["mean_accuracy"] - final["baselines"]["direct"]["mean_accuracy"]["value"]
    assert versus["mean_accuracy"]["value"] == pytest.approx(expected)
    assert "format_rate" not in versus.keys() | value.keys()

    answer, probability, knowledge = refine(
        "ask", run, "Is (a) cold?\n(A) ice\n(B) fire"
    ).stdout.splitlines()
    assert answer in ("Answer: (A) ice", "Answer: (B) fire")
    assert 0.5 <= float(probability.removeprefix("Probability: ")) <= 1
    assert knowledge.startswith("Knowledge: ")
    assert "picks among choices" in refine("ask", run, "Cold?", code=2).stderr
