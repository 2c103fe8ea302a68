import pytest

from refine_core import InputError
from refine_core.data.layouts.problems import read_conversation, read_problem
from tests.helpers import fields_of


def read(layout, **values):
    return layout(fields_of(values, "a.jsonl, line 4"), 4)


def turns(**values):
    return [(m["role"], m["content"]) for m in read(read_conversation, **values).messages]


def share_gpt(*roles):
    return [{"from": role, "value": role[0]} for role in roles]


def test_gsm8k_answers_hold_the_solution_and_the_gold():
    problem = read(read_problem, question="q", answer="2*600 = <<2*600=1200>>1,200\n#### 1,200")
    assert (problem.gold, problem.solution) == ("1,200", "2*600 = 1,200")


def test_a_boxed_solution_gives_the_gold():
    assert read(read_problem, problem="q", solution=r"So \boxed{\frac12}.").gold == r"\frac12"


@pytest.mark.parametrize("gold", [1, "1", "B", "blue"])
def test_choices_are_listed_and_the_gold_is_a_letter(gold):
    problem = read(read_problem, question="Sky?", choices=["red", "blue"], answer=gold)
    assert (problem.question, problem.gold) == ("Sky?\n(A) red\n(B) blue", "B")


def test_a_gold_that_is_one_choices_text_and_anothers_index_is_refused():
    with pytest.raises(InputError, match="does not name one choice"):
        read(read_problem, question="q", choices=["1", "2"], answer="1")


def test_share_gpt_with_a_system_turn():
    expected = [("system", "s"), ("user", "h"), ("assistant", "g")]
    assert turns(conversations=share_gpt("system", "human", "gpt")) == expected
    assert turns(conversations=share_gpt("human", "gpt"), system="s") == expected


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (("human", "human", "gpt"), "turn 2 is the user's"),
        (("human", "gpt", "system"), "turn 3 is the system's"),
        (("human", "bard"), "turn 2 has the role 'bard'"),
        (("human", "gpt", "human"), "must end with a turn of the assistant"),
    ],
)
def test_odd_turns_are_reported_by_row(roles, message):
    with pytest.raises(InputError, match=f"line 4, field 'conversations': {message}"):
        turns(conversations=share_gpt(*roles))


@pytest.mark.parametrize("extra", [{}, {"input": ""}, {"input": None}])
def test_alpaca_without_input(extra):
    assert turns(instruction="Add.", output="3", **extra) == [("user", "Add."), ("assistant", "3")]


def test_alpaca_with_input_and_history():
    found = turns(instruction="Add.", input="1, 2", output="3", history=[["Hi", "Hello"]])
    assert [text for _, text in found] == ["Hi", "Hello", "Add.\n\n1, 2", "3"]


@pytest.mark.parametrize("output", [{"a": 1}, ["a"], True, None])
def test_alpaca_output_must_be_text(output):
    with pytest.raises(InputError, match="line 4, field 'output'"):
        turns(instruction="Add.", output=output)


def test_prompt_and_completion_as_turns_keep_their_reasoning():
    reply = {"role": "assistant", "content": "3", "reasoning_content": "hm"}
    found = turns(prompt=[{"role": "user", "content": "q"}], completion=[reply])
    assert found == [("user", "q"), ("assistant", "<think>\nhm\n</think>\n\n3")]


@pytest.mark.parametrize("answer", ["So 9*2 = 18.\nA: 18", "So 9*2 = 18. #### 18"])
def test_a_worked_answer_gives_its_marked_gold(answer):
    problem = read(read_problem, question="q", answer=answer)
    assert (problem.gold, problem.solution) == ("18", "So 9*2 = 18.")


def test_a_number_is_an_index_only_where_it_cannot_be_a_choice():
    assert read(read_problem, question="q", choices=["2", "4", "6"], answer=2).gold == "C"
    assert read(read_problem, question="q", choices=[2, 4, 6], answer=4).gold == "B"
    for choices, answer in (([2, 4, 6], 2), (["2", "4", "6"], 4)):
        with pytest.raises(InputError, match="does not name one choice"):
            read(read_problem, question="q", choices=choices, answer=answer)


def test_reasoning_beside_a_bare_answer_is_trained_on():
    assert turns(question="q", reasoning="hm", answer=3)[-1][1] == "<think>\nhm\n</think>\n\n3"
