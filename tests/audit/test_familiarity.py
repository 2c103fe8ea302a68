import random

import pytest

from refine_core.audit.abstaining.familiarity import Familiarity
from refine_core.data.synthetic.arithmetic import word_problems


def asked(question, *context):
    return [*context, {"role": "user", "content": question}]


def stories(count, seed):
    return [asked(row["question"]) for row in word_problems("eval", count, seed)]


@pytest.fixture(scope="module")
def arithmetic():
    return Familiarity.fit(stories(400, 5))[0]


def test_new_problems_of_the_audited_kind_are_familiar(arithmetic):
    assert sum(map(bool, map(arithmetic.excess, stories(1000, 6)))) <= 20
    assert not arithmetic.excess(asked("  ANN has 7 bags of 6 beads.\nHow many beads in all？"))


@pytest.mark.parametrize(
    "question",
    [
        "Ann has 7 pens and loses 3 more. How many pens in all?",
        "Ann has 7 bags of 6 beads. How many bags in all?",
        "Ann has 7.5 bags of 6 beads. How many beads in all?",
        "Ann has -7 pens and gets 3 more. How many pens in all?",
        "Ann has 70000000 bags of 6 beads. How many beads in all?",
        "Ann has 7 pens and gets 3 more and gets 4 more. How many pens in all?",
        "Ann has 7 bags of 6 beads.",
        "What is the capital of France?",
        "安有七袋珠子",
        "\ud800",
        "",
    ],
)
def test_another_kind_of_question_is_not(arithmetic, question):
    assert arithmetic.excess(asked(question))


@pytest.mark.parametrize(
    ("roles", "why"), [(["system"], "system"), (["user", "assistant"], "turns")]
)
def test_nor_is_another_setting(arithmetic, roles, why):
    context = [{"role": role, "content": ""} for role in roles]
    assert arithmetic.excess([*context, *stories(1, 5)[0]]) == why


def test_a_system_prompt_must_be_the_audits_unless_each_problem_had_its_own():
    def under(text, prompt):
        return [{"role": "system", "content": text}, *prompt]

    prompts, words = stories(100, 0), [f"Be {'very ' * i}brief." for i in range(100)]
    same, _ = Familiarity.fit([under("Be brief.", each) for each in prompts])
    varied, _ = Familiarity.fit([*map(under, words, prompts)])
    assert not same.excess(under("be  brief.", prompts[0]))
    assert same.excess(under("Be wrong.", prompts[0])) == "system"
    assert not varied.excess(under("Be wrong.", prompts[0]))
    few, _ = Familiarity.fit([*map(under, words[:5], prompts), *prompts[5:]])
    assert few.excess(under("Be wrong.", prompts[9])) == "system"


def test_a_script_without_spaces_is_told_apart_by_its_characters():
    rng = random.Random(0)
    prompts = [asked("".join(rng.choices("甲乙丙有个苹果买了共几", k=12))) for _ in range(200)]
    fitted, _ = Familiarity.fit(prompts)
    assert not fitted.excess(asked("甲有几个苹果乙买了几个果"))
    assert fitted.excess(asked("请写一首关于春天的短诗吧"))


@pytest.mark.parametrize("count", [10, 30, 260])
def test_each_audited_prompt_is_judged_no_more_strictly_than_a_new_one(count):
    rng = random.Random(count)

    def prompt():
        ranks = (int(rng.paretovariate(0.7)) for _ in range(3 + int(rng.expovariate(0.3))))
        return asked(" ".join("".join(chr(97 + int(d)) for d in str(n)) for n in ranks))

    own = new = 0
    for _ in range(3000 // count):
        fitted, familiar = Familiarity.fit([prompt() for _ in range(count)])
        own += familiar.count(False)
        new += sum(bool(fitted.excess(prompt())) for _ in range(count))
    # A new one also meets the limit that the next audited one set, and so is declined more often.
    assert 0 < own <= new + 5 <= 2.2 * own + 10


def test_repeats_of_a_prompt_do_not_vouch_for_it():
    odd = asked("Who wrote Hamlet?")
    fitted, familiar = Familiarity.fit([*stories(100, 0), odd, odd])
    assert familiar[-2:] == [False, False]
    assert fitted.excess(odd)


def test_one_stray_row_does_not_open_an_audit_to_everything():
    fitted, _ = Familiarity.fit([*stories(200, 0), asked("Who wrote Hamlet?")])
    assert fitted.excess(asked("Ann has 7 pens and loses 3 more. How many pens in all?"))
