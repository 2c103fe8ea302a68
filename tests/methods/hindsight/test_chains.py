import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError
from refine_core.data.records import Answer
from refine_core.generation.chat import Chat
from refine_core.generation.loading import load_chat
from refine_core.methods.hindsight import chains
from refine_core.methods.hindsight.settings import Feedback, Hindsight, Phrases
from refine_core.methods.hindsight.template import (
    is_marked,
    marking,
    set_marker,
    switch_off_thinking,
)
from refine_core.methods.hindsight.tokens import labelled, shortened
from refine_core.methods.hindsight.training import divide, targets_of
from refine_core.models.labels import IGNORED
from refine_core.models.loading import ModelSpec
from tests.helpers import template
from tests.methods.hindsight.tools import chat, job, ranked

WORDS = SimpleNamespace(encode=str.split, end_of_turn="EOS")
PLAIN = Phrases(good="GOOD:", bad="BAD:")
HELLO = [Answer("hello there", 0), Answer("no", 1)]
SPEC = ModelSpec("tiny:causal")
ASKED = [{"role": "user", "content": "Hi"}]


def shown(chain):
    ids, labels = labelled(WORDS, "Q: hi ", chain)
    return " ".join(ids), "".join(str(int(label != IGNORED)) for label in labels)


def drawn(record, count=400, feedback=None, **settings):
    how, rng = Hindsight(**settings), random.Random(0)
    every = chains.comparisons_of(record, how.rankings == "chains")
    return [chains.draw(rng.choice(every), feedback or Feedback(), how, rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("form", "last_only", "text", "mask"),
    [
        ("np", False, "Q: hi BAD: no EOS GOOD: hello there EOS", "000110111"),
        ("np", True, "Q: hi BAD: no EOS GOOD: hello there EOS", "000000111"),
        ("pn", False, "Q: hi GOOD: hello there EOS BAD: no EOS", "000111011"),
        ("p", True, "Q: hi GOOD: hello there EOS", "000111"),
        ("n", False, "Q: hi BAD: no EOS", "00011"),
    ],
)
def test_the_four_forms(form, last_only, text, mask):
    assert shown(chains.chain(HELLO, form, PLAIN, last_only)) == (text, mask)


@pytest.mark.parametrize(("sets", "expected"), [(1, 40), (12, 480)])
def test_the_chains_that_ten_pairs_can_give(sets, expected):
    feedback = Feedback(own=[Phrases(good=f"g{n}", bad=f"b{n}") for n in range(sets - 1)])
    found = {
        tuple(chain)
        for n in range(10)
        for forms in chains.variants(
            [Answer(f"yes {n}", 0), Answer(f"no {n}", 1)], None, feedback, Hindsight()
        )
        for chain in forms
    }
    assert len(found) == expected


def test_a_ranking_with_a_tie_has_five_pairs():
    found = chains.comparisons_of(ranked(0, 1, 1, 2), as_chains=False)
    texts = ["".join(tied[0].text for tied in each.ranks) for each in found]
    assert texts == ["AB", "AC", "AD", "BD", "CD"]


def test_a_ranking_as_a_chain_keeps_its_ends_and_never_compares_a_tie():
    keys = {"rankings": "chains", "max_answers": 3, "forms": ["p", "np"], "questions": 0}
    feedback = Feedback(own=[PLAIN])
    long = [c for c in drawn(ranked(0, 1, 1, 2, 3), feedback=feedback, **keys) if len(c) > 1]
    assert {"".join(link.text for link in c) for c in long} == {"EBA", "ECA", "EDA"}
    assert {link.lead for c in long for link in c[1:]} == {"Better answer:\n"}


def test_the_markers_are_trained_beside_all_other_feedback():
    record = ranked(0, 1)
    answers = (record.answers[0], Answer("B", 1, feedback="Too curt."))
    record = replace(record, answers=answers, task="summary")
    firsts = Counter(c[0].lead for c in drawn(record, 2000, forms=["p", "n"], questions=0))
    assert firsts["Bad answer:\n"] == pytest.approx(500, rel=0.15)
    assert firsts["Too curt.\n"] == pytest.approx(100, rel=0.3)
    assert firsts["Readers picked this summary:\n"] == pytest.approx(100, rel=0.3)
    simple = drawn(record, feedback=Feedback(task="none", written=False), questions=0)
    assert {c[0].lead for c in simple} == {"Good answer:\n", "Bad answer:\n"}


def test_questions_come_in_both_orders_and_only_their_verdict_is_learnt():
    asked = {shown(c) for c in drawn(ranked(0, 1), questions=0.5) if len(c) == 3}
    assert asked == {
        (
            f"Q: hi Answer A: {a} EOS Answer B: {b} EOS Which answer is {word}, A or B? {said} EOS",
            "0" * 17 + "11",
        )
        for a, b, word, said in [
            ("A", "B", "better", "A"),
            ("B", "A", "better", "B"),
            ("A", "B", "worse", "B"),
            ("B", "A", "worse", "A"),
        ]
    }


def test_an_answers_own_sources_come_before_its_marker_without_loss():
    chain = chains.chain([Answer("yes", 0, sources="[1] T: x")], "p", PLAIN, last_only=False)
    assert shown(chain) == ("Q: hi [1] T: x GOOD: yes EOS", "00000011")


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("sft", {(("feedback", "A"),)}),
        ("sft_both", {(("feedback", "A"),), (("feedback", "B"),)}),
        ("unlikelihood", {(("feedback", "A"), ("unlikelihood", "B"))}),
    ],
)
def test_the_baselines_have_no_marker(objective, expected):
    own, rng = job(hindsight={"objective": objective}), random.Random(0)
    [pair] = chains.comparisons_of(ranked(0, 1), as_chains=False)
    found = [targets_of(own, pair, rng) for _ in range(20)]
    assert {tuple((n, c[0].lead + c[0].text) for n, c in x.items()) for x in found} == expected


@pytest.mark.parametrize("name", ["chatml", "qwen2_5", "qwen3", "deepseekv3"])
@pytest.mark.parametrize("marker", ["Good:", 'Gut 😀 "{{ 1 + 1 }}" {% x %}\\n\\'])
def test_the_template_gives_a_server_the_tokens_of_training(name, marker):
    own = load_chat(ModelSpec("tiny:causal", name if name == "chatml" else template(name)))
    finished = [*ASKED, {"role": "assistant", "content": "Yes"}]
    before = own.tokenizer.apply_chat_template(finished, tokenize=False)
    with marking(own, None):
        prompt = own.render(ASKED)
    set_marker(own, "An earlier run's marker:")
    set_marker(own, marker)
    ids, labels = labelled(own, prompt, [chains.link(marker, Answer("Yes", 0))])
    served = own.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert served == ids[: labels.count(IGNORED)]
    assert {own.render(ASKED, thinking) for thinking in (True, False)} == {own.decode(served)}
    assert own.decode(served).endswith(f"{marker}\n")
    assert "<think>" not in own.decode(served)
    assert own.tokenizer.apply_chat_template(finished, tokenize=False) == before
    assert (is_marked(own), Chat(own.tokenizer).end_of_turn) == (True, own.end_of_turn)


def test_a_tokenizers_other_templates_are_kept():
    own = chat()
    own.tokenizer.chat_template = {"default": own.template, "tool_use": "Tools"}
    set_marker(own, "Good:")
    assert (own.render(ASKED)[-6:], own.tokenizer.chat_template["tool_use"]) == ("Good:\n", "Tools")


def test_a_base_model_can_be_asked_not_to_think():
    own = load_chat(ModelSpec("tiny:causal", template("qwen3")))
    expected = own.render(ASKED, thinking=False)
    switch_off_thinking(own)
    assert own.render(ASKED) == expected


def test_a_long_prompt_loses_old_turns_first_and_then_its_middle():
    own, system = chat(), {"role": "system", "content": "Be kind."}
    turns = [{"role": role, "content": role * 5} for role in ("user", "assistant") * 2]
    last = {"role": "user", "content": "Start " + "é" * 60 + " end?"}
    whole = [system, *turns, last]
    size = len(own.encode(own.render(whole)))
    assert shortened(own, whole, size) == whole
    assert shortened(own, whole, size - 1) == [system, *turns[2:], last]
    kept, cut = shortened(own, whole, 90)
    assert (kept, cut["content"][:7], cut["content"][-6:]) == (system, "Start é", "é end?")
    assert shortened(own, whole, 50) is None


@given(st.lists(st.integers(0, 3), min_size=2, max_size=5), st.integers(1, 300), st.booleans())
def test_no_chain_is_longer_than_the_limit(ranks, length, as_chains):
    keys = {"max_length": 300, "rankings": "chains" if as_chains else "pairs", "questions": 0.3}
    own, tokens, rng = job(hindsight=keys, feedback={"task": "qa"}), chat(), random.Random(0)
    records = [ranked(*ranks, 4, prompt="x" * length), ranked(0, 1)]
    examples, held, _ = divide(own, SPEC, tokens, records)
    for example in (examples + held) * 4:
        chain = targets_of(own, example.comparison, rng)["feedback"]
        assert len(labelled(tokens, example.prompt, chain)[0]) <= 300


def test_what_is_too_long_is_counted(capsys):
    huge = replace(ranked(), answers=(Answer("y" * 300, 0), Answer("n", 1)))
    own = job(hindsight={"max_length": 200, "eval_size": 0})
    _, _, counts = divide(own, SPEC, chat(), [ranked(0, 1), ranked(0, 1, prompt="x" * 300), huge])
    assert counts == {"comparisons": 2, "held_out": 0, "prompt_shortened": 1, "dropped_too_long": 1}
    assert "1 prompt shortened, 1 dropped too long" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"every comparison is too long.*hindsight.max_length"):
        divide(own, SPEC, chat(), [huge])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hindsight": {"forms": ["np"]}}, "never train the good marker"),
        ({"hindsight": {"forms": ["pn"], "loss_on": "last"}}, "Add `p` to forms"),
        ({"hindsight": {"min_masking": 0.1}}, "min_masking is above"),
        ({"feedback": {"good": "Bad answer:"}}, "would mark both kinds"),
        ({"feedback": {"own": [{"good": " ", "bad": "No:"}]}}, "a phrase needs words"),
        ({"model": "tiny:seq2seq"}, "needs a causal model"),
        ({"judge": {"model": "j"}}, "nothing to compare with"),
        ({"audit": {"gates": "exact_match>=0.5"}}, "exact_match"),
        (
            {
                "hindsight": {
                    "per_device_train_batch_size": 4,
                    "general_text": {"data": "t", "batch_size": 6},
                }
            },
            "does not divide general_text.batch_size=6",
        ),
    ],
)
def test_settings_that_cannot_work(keys, message):
    with pytest.raises(InputError, match=message):
        job(**keys)


def test_ranks_must_share_the_passages_too():
    how = Hindsight(batch_size=8, general_text={"data": "t", "batch_size": 6})
    assert (how.update_size, how.micro_batch(2, "hindsight")) == (14, 1)
    with pytest.raises(InputError, match=r"general_text.batch_size=6 cannot be shared by 4 ranks"):
        how.micro_batch(4, "hindsight")
