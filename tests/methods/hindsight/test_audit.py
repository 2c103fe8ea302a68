import json
import math
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from refine_core import InputError
from refine_core.audit.compare import Side, compare
from refine_core.context import Context
from refine_core.data.records import Answer, Preference
from refine_core.generation.local import LocalGenerator
from refine_core.judges.judge import Judge
from refine_core.methods.hindsight.ask import steer
from refine_core.methods.hindsight.audit.pairwise import Preferences, by_markers
from refine_core.methods.hindsight.audit.rouge import rouge
from refine_core.methods.hindsight.passages import passage, perplexities
from refine_core.methods.hindsight.rows import cases_of
from refine_core.methods.hindsight.settings import Feedback
from refine_core.models import tiny
from refine_core.stages.pairs import above, load_pairs
from refine_core.storage.store import FolderStore
from refine_core.storage.workspace import Workspace
from tests.helpers import jsonl, lines, refine, report, sets
from tests.methods.hindsight.tools import chat, general_text, job, ranked, run_stage
from tests.scripted_server import ScriptedServer, reply

SIDES = ("chosen", "rejected")


def test_rouge():
    expected = {"rouge_1": 0.923077, "rouge_2": 0.545455, "rouge_l": 0.461538, "rouge": 0.643357}
    found = rouge("on the mat the cat sat", ["the cat sat on the red mat"])
    assert found == pytest.approx(expected, abs=1e-6)
    assert rouge("Привет, МИР!", ["other words", "привет мир"])["rouge"] == 1
    assert rouge("", ["words"])["rouge"] == 0


def test_the_markers_pick_what_raw_likelihood_would_not():
    assert (by_markers((-12, -15), (-5, -4)), above(-12, -5)) == (1, 0)
    assert (by_markers((-5, -4), (-12, -15)), by_markers((-3, -4), (-7, -8))) == (0, 0.5)


def test_perplexity_is_over_tokens_and_its_ratio_is_paired():
    before = [[-1.0], [-5.0] * 3]
    found = perplexities(before, [[x - math.log(2) for x in row] for row in before])
    assert found["perplexity_before"].value == pytest.approx(math.exp(4))
    assert found["perplexity"].value == pytest.approx(2 * math.exp(4))
    ratio = found["perplexity_ratio"]
    assert (ratio.low, ratio.high, ratio.n) == pytest.approx((2, 2, 2))


def test_a_long_text_is_trained_on_anywhere_and_audited_at_its_start():
    own, rng = chat(), random.Random(0)
    assert own.decode(passage(own, "abcde", 3)[0]) == "abc"
    found = {own.decode(passage(own, "abcde", 3, rng)[0]) for _ in range(30)}
    assert found == {"abc", "bcd", "cde"}


def test_rows_of_one_prompt_are_one_problem():
    first, other = cases_of([ranked(0, 1), ranked(0, 1, prompt="Other"), ranked(1, 2, 0)])
    assert (len(first.pairs), len(other.pairs), other.references) == (4, 1, ["A"])


def test_a_dialogue_is_held_out_whole_with_all_its_comparisons(tmp_path):
    rows = [
        {side: f"\n\nHuman: {n}\n\nAssistant: {later}{side} {k}" for side in SIDES}
        for n in range(20)
        for later in ("", "b\n\nHuman: Why?\n\nAssistant: ")
        for k in range(3)
    ]
    splits, _ = load_pairs(job(data={"train": str(jsonl(tmp_path / "a.jsonl", rows))}))
    trained, held = ({r.prompt[0]["content"] for r in own} for own in (splits.train, splits.eval))
    assert (len(splits.train), len(splits.eval), trained & held) == (108, 12, set())


def test_the_three_accuracies_are_those_of_plain_forward_passes():
    model, own, rng = tiny.causal().eval(), chat(), random.Random(0)

    def logprobs(given, text):
        given, written = own.encode(given), own.encode(text)
        logits = model(torch.tensor([given + written])).logits[0, len(given) - 1 : -1]
        return logits.log_softmax(1)[range(len(written)), written]

    records, expected, end = [], [], "<|im_end|>"
    for n in range(12):
        a, b = ("".join(rng.choices("abcxyz", k=rng.randint(1, 9))) for _ in range(2))
        records.append(Preference(n, ranked(prompt=f"Q{n}").prompt, (Answer(a, 0), Answer(b, 1))))
        x = own.render(records[-1].prompt)
        good, bad = (
            [logprobs(f"{x}{marker} answer:\n", y + end).sum() for y in (a, b)]
            for marker in ("Good", "Bad")
        )
        asked = [
            f"{x}Answer A:\n{one}{end}Answer B:\n{two}{end}Which answer is better, A or B?\n"
            for one, two in ((a, b), (b, a))
        ]
        picks_a = [bool(logprobs(text, "A") > logprobs(text, "B")) for text in asked]
        likely = [logprobs(x, y + end).mean() for y in (a, b)]
        expected.append(
            {
                "preference_accuracy": float(good[0] - bad[0] > good[1] - bad[1]),
                "preference_accuracy_asked": (picks_a[0] + (not picks_a[1])) / 2,
                "preference_accuracy_likelihood": float(likely[0] > likely[1]),
            }
        )
    found = Preferences(LocalGenerator(model, own, 4), cases_of(records), Feedback()).scores("t")
    assert found == expected
    assert {row["preference_accuracy"] for row in found} == {0, 1}


def test_a_pair_that_the_model_cannot_read_is_left_out_and_counted():
    model = tiny.causal().eval()
    model.config.max_position_embeddings = 120
    huge = Preference(2, ranked(prompt="Q").prompt, (Answer("y" * 200, 0), Answer("n", 1)))
    cases = cases_of([ranked(0, 1, prompt="x" * 200), huge])
    own = Preferences(LocalGenerator(model, chat(), 4), cases, Feedback())
    assert (own.shortened, own.left_out, [*map(len, own.scores("t"))]) == (1, 1, [3, 0])


def prefers_sevens(request):
    text = request["messages"][0]["content"]
    first, second = (part.strip() == "7" for part in re.findall(r"_response>\n(.*?)</", text, re.S))
    return reply(f"\\boxed{{{3 - 2 * first + 2 * second}}}")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The good answer is always 7, and the bad one 4. A tiny model learns that in seconds."""
    folder = tmp_path_factory.mktemp("hindsight")
    rows = [{"prompt": f"Q{n}", "chosen": "7", "rejected": "4", "gold": 7} for n in range(60)]
    tied = {"prompt": "Q", "answers": [{"text": text, "score": 1} for text in "ab"]}
    files = {"a": [*rows[:30], tied], "b": rows[30:48], "held": rows[48:]}
    a, b, held = (str(jsonl(folder / f"{name}.jsonl", own)) for name, own in files.items())
    train = [{"path": a, "name": "a"}, {"path": b, "name": "b", "weight": 2}]
    markers = {"good": "+", "bad": "-", "better": "++", "worse": "--", "task": "none"}
    how = {"max_steps": 120, "batch_size": 8, "per_device_train_batch_size": 4, "eval_samples": 1}
    how |= {"learning_rate": 3e-3, "general_text": general_text(folder, batch_size=4)}
    with ScriptedServer() as server:
        server.script = prefers_sevens
        keys = {"data": {"train": train, "eval": held}, "feedback": markers, "hindsight": how}
        keys |= {"judge": {"model": "j", "url": server.url}, "audit.baselines": ["base"]}
        keys |= {"audit.gates": ["preference_accuracy>=0.7", "perplexity_ratio<=1"]}
        given = sets(*(f"{key}={json.dumps(value)}" for key, value in keys.items()))
        done = refine("run", "jobs/smoke/hindsight.yaml", "--output", folder / "run", *given)
    return folder / "run", done


def values(folder, *names):
    return [report(folder)["metrics"][name]["value"] for name in names]


def test_a_job_learns_the_markers_and_its_audit_says_so(run):
    folder, done = run
    names = ("preference_accuracy", "accuracy", "accuracy_bad", "accuracy_over_bad", "rouge_1")
    assert values(folder / "audit", *names, "win_rate", "loss_rate") == [1, 1, 0, 1, 1, 1, 0]
    assert values(folder / "audit/base", "accuracy_bad", "perplexity_ratio") == [None, 1]
    assert values(folder / "audit", "perplexity_before") == values(
        folder / "audit/base", "perplexity"
    )
    assert "Against the bad marker, the good one helps: +100.0 points" in done.stdout + done.stderr
    assert lines(folder / "audit/responses.jsonl")[0]["sequel"] == [["under the bad marker", "4"]]


def test_each_source_is_counted(run):
    folder, done = run
    summary = json.loads((folder / "run.json").read_text())["stages"]["hindsight"]["summary"]
    assert summary["sources"] == {
        "a": {"rankings": 30, "pairs": 30, "dropped_tied": 1},
        "b": {"rankings": 36, "pairs": 36},
    }
    assert done.stderr.count("no answer is better than another (line 31)") == 1


def test_plain_transformers_gets_the_good_answer(run):
    model = run[0] / "hindsight/model"
    tokenizer = AutoTokenizer.from_pretrained(model)
    turns = [{"role": "user", "content": "Q77"}]
    given = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(model).generate(**given, max_new_tokens=5)
    assert tokenizer.decode(ids[0, given["input_ids"].shape[1] :]) == "7<|im_end|>"


def test_asking_for_a_bad_answer_over_two_rounds(run):
    done = refine("ask", run[0], "Q77", "--bad", "--rounds", 2)
    assert (done.stderr, done.stdout) == ("Round 1: 4\n", "4\n")


def test_a_later_round_is_a_chain_as_in_training(run, monkeypatch):
    prompts, sample = [], LocalGenerator.sample

    def noting(self, given, *more, **keys):
        prompts.append(self.chat.decode(given[0]).partition("assistant\n")[2])
        return sample(self, given, *more, **keys)

    monkeypatch.setattr(LocalGenerator, "sample", noting)
    own = job(feedback={"good": "+", "bad": "-", "better": "++"})
    assert steer(Context(own, Workspace.at(run[0]), "hindsight"), "Q77", False, 3) == "7"
    assert prompts == ["+\n", "-\n7<|im_end|>++\n", "-\n7<|im_end|>++\n"]


@pytest.mark.parametrize(("bad", "rounds", "flag"), [(True, 1, "--bad"), (False, 2, "--rounds")])
def test_what_was_not_trained_cannot_be_asked_for(tmp_path, bad, rounds, flag):
    context = Context(job(hindsight={"forms": ["p"]}), Workspace.at(tmp_path), "hindsight")
    with pytest.raises(InputError, match=f"did not train .* Leave out {flag}"):
        steer(context, "Q", bad, rounds)


@pytest.mark.parametrize(
    ("script", "expected"),
    [(prefers_sevens, (1, 1, 0)), (lambda _: reply("\\boxed{1}"), (0, 0, 1))],
)
def test_a_comparison_is_judged_on_quality_in_both_orders(run, server, tmp_path, script, expected):
    server.script = script
    settings = job(judge={"model": "j", "url": server.url}, audit={"baselines": ["base"]}).judge
    sides = Side.read(run[0] / "audit/base"), Side.read(run[0])
    found = compare(*sides, [], Judge(settings, FolderStore(tmp_path)), None).report.metrics
    assert tuple(found[n].value for n in ("win_margin", "win_rate", "win_flip_rate")) == expected
    assert (found["accuracy"].value > 0.5, "readability_margin" in found) == (True, False)


def test_a_baseline_is_audited_on_dialogues_without_gold_or_general_text(tmp_path):
    rows = [
        {
            side: f"\n\nHuman: {n}\n\nAssistant: b\n\nHuman: Why?\n\nAssistant: {side}"
            for side in SIDES
        }
        for n in range(20)
    ]
    data = {"train": str(jsonl(tmp_path / "hh.jsonl", rows))}
    own = job(data=data, hindsight={"objective": "sft", "max_steps": 1, "eval_size": 0})
    for stage in ("hindsight", "audit"):
        run_stage(tmp_path, stage, own)
    found = report(tmp_path / "audit")
    assert found["metrics"]["preference_accuracy"]["n"] == 2
    assert "not trained to give bad" in found["metrics"]["rouge_over_bad"]["reason"]
    assert "no gold" in found["metrics"]["no_answer_rate"]["reason"]
    assert "no hindsight.general_text" in found["metrics"]["perplexity"]["reason"]
    assert not [warning for warning in found["warnings"] if "repeat" in warning]
    asked = lines(tmp_path / "audit/responses.jsonl")[0]["question"]
    assert asked.endswith("Assistant: b\n\nUser: Why?")


def test_gates_that_cannot_pass_are_named_before_training():
    own = job(audit={"gates": ["win_rate>=0.5", "perplexity<=9", "rouge>=0.1"]})
    assert [text.split()[2] for text in own.gates_in_vain()] == ["win_rate>=0.5", "perplexity<=9"]
