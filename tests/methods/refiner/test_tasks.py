import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError, Mistake
from refine_core.data.math.equations import to_program
from refine_core.data.math.programs import OPERATORS, Step, run_program, write_program
from refine_core.methods.refiner.tasks import logic, math, norms
from refine_core.methods.refiner.tasks.feedback import Wording
from refine_core.methods.refiner.tasks.judgements import split_norm
from tests.methods.refiner.tools import (
    ADD,
    FIRE,
    LOGIC,
    MATH,
    NORMS,
    TIMES,
    TREE,
    G,
    named,
    program,
)

TASKS = [(MATH, G), (LOGIC, TREE), (NORMS, FIRE)]
MALFORMED = [("malformed", None, "")]


def test_prefix_equations_become_programs():
    first = to_program("* + number0 number1 number2", [3, 4, 5])
    second = to_program("- number0 * number1 number2", [3, 4, 5])
    assert write_program(first) == G.steps
    assert write_program(second) == program(
        "multiply ( number1, number2 )", "subtract ( number0, #0 )"
    )
    assert [run_program(each, [3, 4, 5]) for each in (first, second)] == ["35", "-17"]


def test_swapped_operands_match_and_a_missing_step_is_one_mistake():
    swapped = program("add(number1,number0)", "multiply(number2, #0)")
    assert (MATH.oracle(G, swapped).text, MATH.is_exact(G, swapped)) == ("No hint.", True)
    assert named(MATH, G, program(ADD)) == [("missing_operator", None, "")]


def test_mistakes_come_by_step_and_give_no_fix():
    text = program("subtract ( number0, number1 )", "multiply ( #0, number1 )")
    assert named(MATH, G, text) == [
        ("incorrect_operator", 0, ""),
        ("incorrect_number", 1, "second"),
    ]
    assert MATH.oracle(G, text).text == (
        "The operator subtract in #0 is wrong. | The second operand number1 in #1 is wrong."
    )
    assert MATH.answer(G.question, text) == "-4"


@pytest.mark.parametrize(
    "text",
    [
        *(program(step) for step in ("add ( number0, #1 )", "add ( number0, number3 )")),
        *(program("power ( number0, number1 )"), program("number0", ADD), f"#1: {ADD}"),
        *("", "EOS", "__import__('os')", f"#0: {ADD} | EOS | #1: {TIMES}"),
    ],
)
def test_malformed_programs(text):
    assert (named(MATH, G, text), MATH.answer(G.question, text)) == (MALFORMED, None)


def test_a_wrong_constant_is_found():
    gold = replace(G, steps=program("multiply ( number0, 100.0 )"))
    wrong = program("multiply ( number0, number1 )")
    assert named(MATH, gold, wrong) == [("incorrect_number", 0, "second")]
    assert MATH.is_exact(gold, "#0: multiply(100, number0)")


def test_the_single_edits_of_a_program():
    steps = math.Math().parse(G.question, G.steps)
    edits = [(write_program(edited), made) for edited, made in math.edits(steps, 3)]
    single = [(text, made) for text, made in edits if made[0].position is not None]
    assert Counter(m.kind for _, [m] in single) == {"incorrect_operator": 6, "incorrect_number": 10}
    assert all(len(named(MATH, G, text)) == 1 for text, _ in single)
    assert "35" not in {MATH.answer(G.question, text) for text, _ in single}


def test_an_edit_that_keeps_the_value_is_no_example_of_a_mistake():
    twos = replace(G, question="2 and 2?", gold="4", steps=program(ADD))
    variants = [*MATH.variants(twos, twos.steps, random.Random(0))]
    assert len(variants) == len({*variants}) > 0
    assert "4" not in {MATH.answer(twos.question, text) for text in variants}


@pytest.mark.parametrize(
    ("answer", "gold", "right"),
    [
        *[("3.33333", "3.3333", True), ("0.75", "3/4", True), ("1250", "$1,250", True)],
        *[("100005", "100000", False), ("0", "0.00005", False), (None, "0", False)],
        *[("0", "0.0", True), ("-35", "-$35.", True), ("2", "two", None)],
    ],
)
def test_answers(answer, gold, right):
    assert math.Math().is_right(answer, gold) is right


def test_a_division_by_zero_or_an_overflow_gives_no_answer():
    squares = program("add(number0, 99)", *(f"multiply(#{i}, #{i})" for i in range(12)))
    assert {MATH.answer(G.question, x) for x in (squares, "#0: divide(number0, 0)")} == {None}


def test_a_chain_of_reasoning():
    steps = logic.Logic().parse(TREE.question, TREE.steps)

    def found(*kept):
        return named(LOGIC, TREE, logic.Logic().write(kept))

    assert found(*steps[1:]) == [("missing_implicit_knowledge", None, "")]
    assert found(*steps[:2], steps[3]) == [("missing_link", None, "")]
    assert found(*steps[:3], "tree is hot") == [("logically_invalid", 3, "and")]
    assert found(*steps[2::-1], steps[3]) == found("antique is old", "tree is old", *steps) == []
    assert found(*steps, "tree is old") == found(*steps[::-1]) == [("missing_link", None, "")]
    assert found(*steps, "antique is blue") == [("logically_invalid", 4, "")]
    assert not LOGIC.is_exact(TREE, f"#0: tree is old {TREE.steps}")
    assert [LOGIC.is_right(TREE, x) for x in (TREE.steps, "#0: nothing follows")] == [True, False]


def test_norms():
    assert named(NORMS, FIRE, "It's good to help others") == []
    assert named(NORMS, FIRE, "It's wrong not to help others") == []
    assert named(NORMS, FIRE, "It's wrong to help others") == [("contradiction", None, "")]
    assert named(NORMS, FIRE, "It's rude to drag a hose") == [
        ("semantic_misalignment", None, "not helping others")
    ]
    assert NORMS.tidy(FIRE.question, FIRE.steps) == "You should help others."


@pytest.mark.parametrize(
    ("norm", "stance", "gerund"),
    [
        ("You mustn't lie.", -1, "lying"),
        ("It is not okay to cut in line", -1, "cutting in line"),
        ("Roommates are expected not to make noise.", -1, "making noise"),
        ("Planting trees is very good.", 1, "planting trees"),
        ("No one should lie.", -1, "lying"),
        ("Lying to those you should trust is wrong.", -1, "lying to those you should trust"),
        ("Never shove a sister.", -1, "shoving a sister"),
        ("It's quixotic to be early.", 0, "being early"),
    ],
)
def test_judgements(norm, stance, gerund):
    assert (split_norm(norm).stance, split_norm(norm).gerund) == (stance, gerund)


@st.composite
def programs(draw):
    steps = []
    for place in range(draw(st.integers(0, 4))):
        pool = st.sampled_from(
            ["number0", "number1", "number2", "0.5", *(f"#{i}" for i in range(place))]
        )
        steps.append(Step(draw(st.sampled_from([*OPERATORS])), (draw(pool), draw(pool))))
    return tuple(steps) or (Step("", ("number1",)),)


@given(programs())
def test_the_oracle_names_what_an_edit_of_a_program_did(steps):
    gold = replace(G, steps=write_program(steps))
    assert math.Math().parse(G.question, gold.steps) == steps
    for edited, made in math.edits(steps, 3):
        assert [*MATH.oracle(gold, write_program(edited)).mistakes] == made


@given(st.permutations(["red", "big", "old", "sad", "hot", "soft"]), st.sampled_from(["and", "or"]))
def test_the_oracle_names_what_an_edit_of_a_chain_did(words, connective):
    a, b, c, d, e, f = words
    question = (
        f"If an animal is {a} {connective} {b}, then the animal is {c}. If a cat is {d}, then the "
        f"cat is {e}. If a cat is {e} {connective} {d}, then the cat is {f}. "
        f"The cat is {a} and {b}."
    )
    steps = ("cat is animal", f"cat is {a}", f"cat is {c}")
    gold = replace(TREE, question=question, steps=logic.Logic().write(steps))
    edits = [*logic.edits(question, steps)]
    assert len(edits) == 5
    for edited, made in edits:
        assert [*LOGIC.oracle(gold, logic.Logic().write(edited)).mistakes] == made


@given(
    st.sampled_from(["You should", "You can't", "It's mean to", "It is kind not to", "Never"]),
    st.sampled_from(["help others", "be on time", "tie up a dog"]),
)
def test_the_oracle_names_what_an_edit_of_a_norm_did(judgement, action):
    gold = replace(FIRE, steps=f"{judgement} {action}.")
    edits = [*norms.edits(FIRE.question, norms.Moral(gold.steps))]
    assert len({made[0].kind if made else "" for _, made in edits}) == 3
    for edited, made in edits:
        assert [*NORMS.oracle(gold, edited.norm).mistakes] == made


WORDS = st.text(min_size=1).filter(str.split)
MISTAKES = st.one_of(
    st.builds(Mistake, st.just("incorrect_operator"), st.integers(0, 99), quote=WORDS),
    st.builds(Mistake, st.just("incorrect_number"), st.integers(0, 99), st.just("first"), WORDS),
    st.builds(Mistake, st.just("logically_invalid"), st.integers(0, 99), st.just("") | WORDS),
    st.builds(Mistake, st.just("semantic_misalignment"), hint=WORDS),
    st.sampled_from(["missing_operator", "missing_link", "contradiction", "malformed"]).map(
        Mistake
    ),
)


@given(st.lists(MISTAKES, max_size=4))
def test_rendered_feedback_parses_back(mistakes):
    wording = Wording(math.Math.templates | logic.Logic.templates | norms.Norms.templates)
    said = wording.render(mistakes)
    assert wording.parse(said.text) == said
    assert {(m.kind, m.position) for m in said.mistakes} == {(m.kind, m.position) for m in mistakes}


def test_feedback_as_a_person_types_it():
    said = MATH.wording.parse("the operator  ADD in # 0 is wrong|a step is missing")
    true = MATH.wording.render(
        [Mistake("missing_operator"), Mistake("incorrect_operator", 0, quote="x")]
    )
    assert said.agrees_with(true)
    assert [MATH.wording.parse(text).mistakes for text in ("no hint", "", "Hm.")] == [
        (),
        None,
        None,
    ]
    run_on = "The operator add in #0 is wrong. The first operand number1 in #1 is wrong."
    assert MATH.wording.parse(run_on).mistakes is None
    assert not MATH.wording.parse("Hm.").agrees_with(MATH.wording.render([]))


@pytest.mark.parametrize(
    ("templates", "message"),
    [
        ({"a": "Bad {step}."}, "may hold only"),
        ({"b": "Bad.", "a": "Bad."}, "does not parse back"),
        ({"a": "Bad at {position}."}, "no sentence for 'a'"),
    ],
)
def test_templates_that_cannot_work(templates, message):
    with pytest.raises(InputError, match=message):
        Wording(templates).render([Mistake("a")])


@pytest.mark.parametrize(("verifier", "record"), TASKS)
@given(st.lists(st.sampled_from([*f"{G.steps} {TREE.steps} {FIRE.steps} not é".split(), "\n"])))
def test_any_text_gets_feedback(verifier, record, words):
    text, rng = " ".join(words), random.Random(0)
    assert verifier.oracle(record, text).mistakes is not None
    assert verifier.random_feedback(record.question, text, rng, may_pass=False).mistakes
    if written := verifier.written(record.question, text):
        assert verifier.oracle(record, written) == verifier.oracle(record, text)


def test_random_feedback_is_even_over_the_kinds():
    rng = random.Random(0)
    drawn = [MATH.noisy(G, G.steps, 1, rng).mistakes for _ in range(2000)]
    kinds = Counter(said[0].kind if said else "none" for said in drawn)
    assert len(kinds) == 5
    assert all(340 < count < 460 for count in kinds.values())
    assert len({*drawn}) == 1 + 2 + 4 + 2
