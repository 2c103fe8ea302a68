import pytest
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError
from refine_core.data.layouts.steps import read_steps
from refine_core.data.math.equations import to_program
from refine_core.data.math.programs import numbers_in, parse_program, with_slots, write_program
from refine_core.data.synthetic.stories import step_problems
from tests.helpers import fields_of


def read(**values):
    return read_steps(fields_of(values, "d.csv, line 2"), 1)


def test_numbers_in_ordinary_text():
    text = "On the 2nd, R2 paid $1,250.50 for 5kg, 3-4 cans, .5 l and 1,2 at -7 degrees."
    assert numbers_in(text) == [1250.5, 5, 3, 4, 0.5, 1, 2, -7]
    assert with_slots(text) == (
        "On the 2nd, R2 paid $number0 for number1 kg, number2-number3 cans, number4 l and "
        "number5,number6 at number7 degrees."
    )


@pytest.mark.parametrize(
    ("equation", "steps"),
    [
        ("x = (3 + 1,000) × 3", "#0: add ( number0, number2 ) | #1: multiply ( #0, number1 )"),
        ("3 – 3 − 100.0 = -100", "#0: subtract ( number0, number1 ) | #1: subtract ( #0, 100 )"),
        ("- 1000 -2", "#0: subtract ( number2, number3 )"),
        ("1000 / -2", "#0: divide ( number2, number3 )"),
        ("-(3 + 007)", "#0: add ( number0, 7 ) | #1: subtract ( 0, #0 )"),
        ("( 1000.0 )", "#0: number2"),
        ("#0: substract ( number1, number0 )", "#0: subtract ( number1, number0 )"),
    ],
)
def test_equations(equation, steps):
    assert read(question="3, 3, 1,000 and -2?", equation=equation).steps == f"{steps} | EOS"


def test_slots_are_filled_and_follow_the_reading_order():
    found = read(
        Question="In 2d, number1 less number0 ?", Numbers="4.0 9.50", Equation="- number1 number0"
    )
    assert found.question == "In 2d, 9.5 less 4 ?"
    assert found.steps == "#0: subtract ( number1, number2 ) | EOS"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(
            ({"question": "1 or 2?", "equation": text}, "field 'equation': .* is no calculation")
            for text in ("2 ** 9", "exit()", "1 2", "+ 1", "number2", "(" * 900 + "1" + ")" * 900)
        ),
        ({"question": "number1?", "numbers": "1", "equation": "1"}, "expected 2 numbers"),
        ({"question": "number0?", "numbers": [1, "a"], "equation": "1"}, "field 'numbers'"),
        ({"question": "number0?", "equation": "1"}, "no numbers among the columns"),
        ({"question": "Why?"}, "no steps among the columns"),
        ({"rules": [], "fact": "a"}, "expected a list of texts"),
        ({"actor_input": "a", "actor_output": "b"}, "write the norm"),
    ],
)
def test_bad_rows(values, message):
    with pytest.raises(InputError, match=f"d.csv, line 2.*{message}"):
        read(**values)


def test_both_layouts_of_a_moral_story_give_one_record():
    marked = read(
        actor_input="<|SIT|> S. <|INT|> I. <|I_ACT|> A. <|NRM|>", actor_output="N. <|M_ACT|> M."
    )
    apart = read(situation="S.", intention="I.", immoral_action="A.", norm="N.", moral_action="M.")
    expected = ("Situation: S. Intention: I. Immoral action: A.", "N. Action: M.", "M.")
    assert {(each.question, each.steps, each.gold) for each in (marked, apart)} == {expected}


@given(st.lists(st.sampled_from([*"+-*/()=x.,12 ", " ", " number0 "]), max_size=12).map("".join))
def test_any_equation_gives_a_program_that_parses_back_or_none(text):
    program = to_program(text, [1, 2])
    assert program is None or parse_program(write_program(program), 10_000) == program


def test_the_built_in_splits_share_no_story():
    train, held = (
        {with_slots(read(**row).question) for row in step_problems(split, 500, seed)}
        for split, seed in (("train", 0), ("eval", 1))
    )
    assert (len(train) > 300, train & held) == (True, set())


def test_numbers_that_touch_other_text():
    text = "Rs.500 for a 3x4 grid at −5, version 1.2.3"
    assert numbers_in(text) == [500, 3, 4, -5, 1.2]
    assert with_slots(text).startswith("Rs.number0 for a number1 x number2 grid at number3,")
