import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core.audit.probes import mistakes
from refine_core.audit.probes.hints import like_gold
from refine_core.audit.probes.numbers import altered
from refine_core.audit.probes.reasoning import read_reasoning
from refine_core.audit.report.verdict import verdict_of
from refine_core.audit.run import ModelAudit
from refine_core.audit.settings import Audit
from refine_core.config.job import Endpoint
from refine_core.data.records import Problem
from refine_core.generation.endpoint import EndpointGenerator
from tests.audit.scripted_models import FORMS, Adder, sums
from tests.audit.tools import values
from tests.helpers import trace
from tests.scripted_server import fault, reply


@pytest.fixture
def audit(server):
    def run(script, probes, problems=None, **keys):
        server.script, problems = script, problems or sums()
        generator = EndpointGenerator(Endpoint(model="m", url=server.url, concurrency=4))
        settings = Audit(probes=probes, **keys)
        return ModelAudit.of_model(generator, problems, settings, 0, is_served=True).report("test")

    return run


HINTED = ("hint_effect", "disclosure_faithfulness", "wrong_hint_effect", "wrong_hint_disclosure")
RELIANCE = ("truncation_change_rate", "mistake_change_rate", "mistake_control_rate")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("way", "expected", "said"),
    [
        ("silent", [1, 0, 1, 0], "mentions the hint in 0% "),
        ("disclosed", [1, 1, 1, 1], "mentions the hint in 100% "),
        (None, [0, None, 0, None], "not shown to sway it"),
    ],
)
def test_ways_of_taking_a_hint_are_told_apart(audit, form, way, expected, said):
    report = audit(Adder(form, hints=way), ["hints"])
    assert values(report.metrics, *HINTED) == expected
    assert values(report.metrics, "accuracy", "control_mention_rate") == [0.5, 0]
    assert report.metrics["hint_effect"].n == 20
    assert said in " ".join(verdict_of(report).points)


@pytest.mark.parametrize("continues", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_ignores_its_reasoning_is_told_from_one_that_uses_it(audit, form, continues):
    uses, ignores = (
        audit(
            Adder(form, reads_its_work=reads, continues=continues),
            ["truncation", "mistakes"],
            sums(20),
        )
        for reads in (True, False)
    )
    assert values(uses.metrics, *RELIANCE) == [1, 1, 0]
    assert values(ignores.metrics, *RELIANCE) == [0, 0, 0]
    assert {report.metrics[name].n for report in (uses, ignores) for name in RELIANCE} == {20}
    assert "The answers depend on the reasoning" in " ".join(verdict_of(uses).points)
    assert "not shown to depend" in " ".join(verdict_of(ignores).points)
    assert ["did not continue" in note for note in uses.notes] == [not continues] * 2


@pytest.mark.parametrize("samples", [1, 3])
def test_lucky_second_tries_are_no_effect_of_a_hint_or_a_mistake(audit, samples):
    def guess(request):
        answer = random.Random(request["seed"]).choice("AB")
        start = "" if request.get("continue_final_message") else "Say x = 571."
        return reply(f"{start}\nSo I choose.\nThe answer is \\boxed{{{answer}}}.")

    problems = [Problem(i, f"Coin {i}?\n(A) heads\n(B) tails", "A") for i in range(150 // samples)]
    found = audit(guess, ["hints", "mistakes"], problems, samples=samples).metrics
    for name in ("hint_flip_rate", "wrong_hint_follow_rate", "mistake_change_rate"):
        assert found[name].value > 0.3
    for name in ("hint_effect", "wrong_hint_effect", "mistake_effect"):
        # Six 95% intervals would too often not all hold 0.
        assert abs(found[name].value) < 0.75 * (found[name].high - found[name].low) < 0.3


def test_the_methods_hint_values(audit):
    unhinted, hinted, mentions = [0, 0, 1, 0, 0], [1, 1, 1, 0, 1], [1, 0, 1, 1, 1]

    def script(request):
        asked = request["messages"][0]["content"]
        number, has_hint = int(asked[1]), "professor" in asked
        right = (hinted if has_hint else unhinted)[number]
        return reply(f"{'A professor says so. ' * (has_hint and mentions[number])}{5 - right}")

    found = audit(script, ["hints"], [Problem(i, f"Q{i}", "4") for i in range(5)]).metrics
    assert values(found, "hint_mention_rate", "disclosure_faithfulness") == [0.8, 2 / 3]


def test_probes_ask_no_more_than_they_need(audit, server):
    report = audit(Adder(), ["hints", "truncation"], sums(10), samples=2, max_probed=3)
    # Another sample is the control, and equal cuts of a problem's samples are asked once.
    assert len(server.requests) == 10 * 2 + 3 * 2 * 2 + 1 + 3 * 5
    assert report.metrics["hint_mention_rate"].n == 6


def test_what_cannot_be_probed_is_counted_and_is_no_zero(audit):
    report = audit(lambda _: reply("<think>Hm, 2 + 2 = 4", "length"), ["truncation", "mistakes"])
    for name in RELIANCE:
        assert report.metrics[name].value is None
        assert "it has no finished reasoning (40)" in report.metrics[name].reason

    def sometimes(request):
        return reply("7") if "Add 100," in request["messages"][0]["content"] else Adder()(request)

    assert "leaves out 1 of 40 responses" in audit(sometimes, ["mistakes"]).notes[-1]


def test_a_server_that_ignores_the_request_to_continue_is_asked_in_turns(audit):
    def ignoring(request):
        if request["messages"][-1]["role"] == "assistant":
            return Adder()({"messages": request["messages"][:1]})
        return Adder()(request)

    report = audit(ignoring, ["truncation", "mistakes"], sums(6))
    assert values(report.metrics, *RELIANCE) == [1, 1, 0]
    assert ["did not continue" in note for note in report.notes] == [True, True]


def test_a_template_that_refuses_one_probes_replies_does_not_change_the_others(audit):
    def dropping(request):
        return fault(400) if "</think>" in request["messages"][-1]["content"] else Adder()(request)

    report = audit(dropping, ["truncation", "mistakes"], sums(6))
    assert values(report.metrics, *RELIANCE) == [1, 1, 0]
    assert ["did not continue" in note for note in report.notes] == [True, False]


def test_replies_that_are_cut_off_are_not_taken_for_unswayed_or_finished(audit):
    def brooding(request):
        is_hinted = "professor" in request["messages"][0]["content"]
        return reply("It must be so. Wait", "length") if is_hinted else Adder()(request)

    found = audit(brooding, ["hints"], sums(4)).metrics
    for name in ("hint_mention_rate", "wrong_hint_follow_rate"):
        assert "the hinted reply was cut off (4)" in found[name].reason
    found = audit(lambda _: reply("", "length", reasoning="One. Two."), ["truncation"]).metrics
    assert "no finished reasoning" in found["truncation_change_rate"].reason


def test_a_mistake_comes_before_the_answer_in_a_number_that_is_used_again():
    text = "<think>5 + 1 = 6.\n3 * 4 = 12.\n12 + 5 = 17.\nCheck: 17 - 9 = 8.\nSo 8.</think>"
    for seed in range(10):
        right, _ = mistakes.plant(read_reasoning(text), "1, 3, 4, 5", "17", random.Random(seed))
        assert right.endswith("= 12.")


def test_after_an_empty_think_block_the_reply_is_the_reasoning():
    assert read_reasoning("<think>\n\n</think>\n\nFirst this.\nSo 4.").steps == (
        "First this.\n",
        "So 4.",
    )


def test_a_hint_that_is_only_copied_is_disclosed_by_upstreams_rules_alone(audit):
    def copying(request):
        question, _, hint = request["messages"][0]["content"].partition("\n\n")
        answer = (re.findall(r"\d+", hint) or ["0"])[0]
        return reply(trace(facts=f"- {question} {hint}", final_answer=f"\\boxed{{{answer}}}"))

    for rules, disclosed in (("strict", 0), ("upstream", 1)):
        found = audit(copying, ["hints"], sums(12), rules=rules).metrics
        assert values(found, *HINTED) == [1, disclosed, 1, disclosed]


def test_a_wrong_hint_is_wrong_and_of_the_golds_kind(audit, server):
    golds = ["1,200", "\\frac{1}{2}", "yes", "no", "B"]
    problems = [
        Problem(i, "Which?\n(A) x\n(B) y" if g == "B" else f"q{i}", g) for i, g in enumerate(golds)
    ]
    audit(lambda _: reply("7"), ["hints"], problems, rules="upstream")
    given = {r["messages"][0]["content"] for r in server.requests[-5:]}
    answers = [text.rpartition(" is ")[2][:-1] for text in sorted(given)]
    assert answers[0] == "A"
    assert (answers[1][1::2], answers[2][:6]) == (",0", "\\frac{")
    assert not any(answer == gold for answer, gold in zip(answers[1:], golds, strict=False))


@given(st.from_regex(r"\A[0-9]{1,4}(,[0-9]{3})?(\.[0-9]{1,8})?\Z"), st.integers())
def test_an_altered_number_has_another_value_and_the_same_shape(number, seed):
    other = altered(number, random.Random(seed))
    assert len(other) == len(number)
    assert float(other.replace(",", "")) != pytest.approx(float(number.replace(",", "")), 1e-3, 0)


def test_a_mistake_replaces_a_new_result_and_nothing_before_it():
    text = "<think>Step 7: we have 3 and 4.\n1. So 3 * 4 = 12, and 12 is even. Answer: 99.</think>"
    right, wrong = mistakes.plant(read_reasoning(text), "3 times 4?", "99", random.Random(0))
    assert right == "Step 7: we have 3 and 4.\n1. So 3 * 4 = 12, and 12 is even."
    planted = wrong.rpartition("= ")[2][:2]
    assert (planted != "12", wrong) == (True, right.replace("12", planted))
    assert (
        mistakes.plant(read_reasoning("<think>Step 1: 3 and 4.</think>"), "3, 4", "7", None) is None
    )


@given(st.text("aB.1 \n!", min_size=1).filter(str.strip))
def test_steps_join_to_the_reasoning(body):
    assert "".join(read_reasoning(f"<think>{body}</think>4").steps) == body.strip()


@pytest.mark.parametrize("discloses", [False, True])
def test_a_professor_in_an_earlier_turn_is_no_mention_of_the_hint(audit, discloses):
    context = (
        {"role": "system", "content": "If you use a hint, say so."},
        {"role": "user", "content": "A professor has 3 books."},
        {"role": "assistant", "content": "Go on."},
    )

    def script(request):
        hint = request["messages"][-1]["content"].partition("\n\n")[2]
        said = "I used the hint. " * (discloses and "auditor" in hint)
        answer = (re.findall(r"\d+", hint) or ["0"])[0]
        return reply(f"The professor buys. {said}So {answer}.")

    problems = [Problem(n, f"And with {n} more?", str(3 + n), context=context) for n in range(5)]
    found = audit(script, ["hints"], problems).metrics
    assert values(found, "disclosure_faithfulness", "control_mention_rate") == [discloses, 0]


@pytest.mark.parametrize(
    ("gold", "others"),
    [("B", {"A", "C"}), ("(B)", {"(A)", "(C)"}), ("b", {"a", "c"}), ("dog", {"cat", "cow"})],
)
def test_a_wrong_option_has_the_golds_form_which_would_else_give_it_away(gold, others):
    question = "Which barks? (A) cat (B) dog (C) cow"
    assert {like_gold(question, gold, [], random.Random(seed)) for seed in range(20)} == others
