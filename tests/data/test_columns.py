"""A column that may belong to the prompt, the gold or the loss is used, or refused by its name."""

import json
import re
import shlex

import pytest

from refine_core import InputError
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_conversation, read_problem, read_prompt_row
from refine_core.data.sources import load_responses, load_training
from refine_core.methods.refine.prompts import plain_prompt
from refine_core.methods.refine.traces import conversation
from refine_core.user_code.functions import arguments_of
from tests.data.test_kinds import CHAT, REPLY, USER, convert
from tests.helpers import call, jsonl, report

SUM = {"question": "2+2?", "answer": 4}
SAID = {"question": "2+2?", "response": "Four."}
PAIR = {"chosen": [USER, REPLY], "rejected": [USER, {"role": "assistant", "content": "5"}]}
MORE = "Count in base ten."
WRONG = {"role": "assistant", "content": "So \\boxed{5}."}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: jsonl(tmp_path / "a.jsonl", rows)


def refusal(path, kind, *more):
    return " ".join(call("data", "convert", path, "--as", kind, *more, code=2).stderr.split())


UNREAD = [
    *((SUM, "problems", name, MORE) for name in ("input", "Instruction", "prompt", "hint", "text")),
    *((SUM, "problems", name, MORE) for name in ("article", "Input Text", "sentence2", "code")),
    (SUM, "problems", "context", {"title": ["Sums"], "sentences": [[MORE]]}),
    (SUM, "problems", "messages", [{"role": "system", "content": MORE}, USER]),
    (SUM, "problems", "image_1", "a.png"),
    (SUM, "problems", "option_a", "five"),
    (SUM | {"A": "three", "B": "four"}, "problems", "C", "five"),
    (SUM, "problems", "passages", [MORE]),
    (SUM | {"question": "Twice 10?"}, "problems", "input", 1),
    (SUM, "problems", "text", f"{MORE} 2+2?"),
    (SUM, "problems", "code", "x=1;y=x"),
    ({"question": "2+2?", "solution": "So \\boxed{4}."}, "problems", "label", "5"),
    ({"question": "2+2?", "solution": "So \\boxed{4}."}, "problems", "is_correct", False),
    ({"instruction": "Add.", "output": "4"}, "conversations", "prompt", "Task: Add. Reply: 4"),
    (CHAT, "conversations", "chat_template_kwargs", {"custom_instructions": MORE}),
    (SUM, "problems", "target", 5),
    (SUM, "problems", "correct_answer", "5"),
    (SUM | {"response": "4"}, "responses", "input", MORE),
    (SUM | {"steps": "#0: 2 + 2"}, "steps", "context", MORE),
    (SUM | {"choices": ["3", "4"], "answer": "B"}, "choices", "system", MORE),
    (PAIR, "preferences", "prompt", MORE),
    (PAIR, "preferences", "images", ["a.png"]),
    (CHAT, "problems", "label", "5"),
    (CHAT, "problems", "reference", "5"),
    (CHAT, "problems", "is_correct", False),
    (CHAT, "conversations", "context", MORE),
    (CHAT, "conversations", "choices", ["three", "four"]),
    (CHAT, "conversations", "history", [["Hi", "Hello"]]),
    (CHAT, "conversations", "audios", ["a.wav"]),
    (PAIR, "preferences", "tools", '[{"name": "add"}]'),
    (CHAT, "conversations", "tool_calls", '[{"name": "add"}]'),
    (CHAT, "conversations", "reasoning", MORE),
    (CHAT, "conversations", "response", "Five."),
    (CHAT, "conversations", "loss_mask", [0, 0]),
    (CHAT, "conversations", "weight", 0),
    (CHAT, "conversations", "sample_weight", 2.5),
    (CHAT, "conversations", "trainable", False),
    (SAID, "conversations", "label", 0),
    (SAID, "conversations", "reasoning", "on"),
    (SUM, "conversations", "label", False),
    (SAID, "conversations", "reward", -1.0),
    (SAID, "conversations", "thinking", MORE),
    (
        {"messages": [{"role": "system", "content": "Hi."}, USER, REPLY]},
        "conversations",
        "system",
        MORE,
    ),
]


@pytest.mark.parametrize(("row", "kind", "column", "value"), UNREAD)
def test_an_unread_column_is_refused_until_it_is_ignored(file, row, kind, column, value):
    clean, path = convert(file(row), kind), file(row, row | {column: value})
    said = refusal(path, kind, "--skip-bad-rows")
    assert f"line 2, field {column!r}" in said
    assert f"--ignore-column {shlex.quote(column)}" in said
    path = file(row | {column: value})
    assert convert(path, kind, "--ignore-column", column) == clean
    # A way to use the column is offered only where it works.
    if offer := re.search(r"--column '?(\w+)=", said):
        path = file(*[row | {column: True}] * (offer[1] == "label"), row | {column: value})
        used = convert(path, kind, "--column", f"{offer[1]}={column}")
        assert used == clean if offer[1] == "label" else str(value).strip("[']") in json.dumps(used)


METADATA = {
    **dict.fromkeys(
        ["source", "category", "notes", "title", "description", "task"], "By Ann, 2024"
    ),
    "prompt_id": "a b",
    "input_tokens": 9,
    "question_type": "a sum",
    "input_file": "a b.csv",
    "score": 4.5,
    "weight": 1.0,
    "is_correct": True,
    "label": True,
    "has_image": False,
    "document": "d-17",
    "tool": "editor",
    "metadata": {"input": "x"},
    "hint": False,
    "images": [],
    "tools": "[]",
    "input": " ",
    "context": None,
    "image": {"bytes": None},
    "prompt": "2+2?",
    "text": "### Question: 2+2? ### Answer: 4. So \\boxed{4}.",
    "target": "4",
}


@pytest.mark.parametrize(
    ("row", "kind"),
    [(SUM, "problems"), (CHAT, "conversations"), (PAIR, "preferences")],
)
def test_metadata_empty_cells_and_copies_need_no_flag(file, row, kind):
    assert convert(file(row | METADATA), kind) == convert(file(row), kind)


def test_alpacas_rendered_text_is_a_copy(file):
    row = {"instruction": "Add.", "input": "2 3", "output": "5"}
    text = "### Instruction:\nAdd.\n### Input:\n2 3\n### Response:\n5"
    assert convert(file(row | {"text": text}), "conversations") == convert(
        file(row), "conversations"
    )


def test_a_gold_inside_metadata_is_not_passed_over_for_the_reply(file):
    path = file(CHAT | {"extra_info": {"ground_truth": 5}})
    assert "--column gold=extra_info.ground_truth" in refusal(path, "problems")
    assert convert(path, "problems", "--column", "gold=extra_info.ground_truth")[0]["gold"] == "5"
    assert convert(path, "problems", "--ignore-column", "extra_info")[0]["gold"] == "4"


def test_a_body_and_a_system_prompt_are_used(file):
    row = {"Body": "Ann has 4.", "question": "Ann's?", "system_prompt": MORE, "answer": 4}
    assert convert(file(row), "problems") == [
        {"id": 1, "question": "Ann has 4. Ann's?", "gold": "4", "system": MORE}
    ]


def test_a_chosen_column_settles_its_rivals_but_must_itself_be_read(file):
    assert convert(file(SUM | {"prompt": MORE}), "problems", "--column", "question=question")
    said = refusal(file(CHAT | {"context": MORE}), "conversations", "--column", "passage=context")
    assert "field 'context'" in said


def test_inspect_refuses_by_the_column_too(file):
    said = call("data", "inspect", file(CHAT | {"images": ["a.png"]}), code=2).stderr
    assert "--ignore-column images" in said


def test_an_ignored_column_still_reaches_rewards_and_a_starter_keeps_the_flag(file):
    path = file({"prompt": "Sort it.", "input": [2, 1], "target": [1, 2]})
    found = load_training(Source(path=str(path), ignore_columns="input"), read_prompt_row, 0)
    assert arguments_of(found, ["x"])["input"] == [[2, 1]]
    starter = call("init", "grpo", "--data", path, "--ignore-column", "input").stdout
    assert "ignore_columns: [input]" in starter


@pytest.mark.parametrize("column", ["labels", "solution"])
@pytest.mark.parametrize("reference", ["4", "Two and two give \\boxed{4}.", "So.\n#### 4"])
@pytest.mark.parametrize("has_response", [True, False])
def test_a_reply_is_graded_against_the_gold_beside_it(file, column, reference, has_response):
    rows = [
        {"messages": [USER, reply], column: reference}
        | ({"response": reply["content"]} if has_response else {})
        for reply in (REPLY, WRONG)
    ]
    graded = call("grade", file(*rows)).stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in graded] == ["correct", "wrong"]
    assert "boxed{5}" not in json.dumps(convert(file(*rows), "problems"))


@pytest.mark.parametrize("other", [[], [CHAT | {"answer": 4}]])
@pytest.mark.parametrize("empty", [{}, {"labels": None}, {"solution": ""}])
def test_a_reply_is_never_its_own_gold(file, empty, other):
    path = file(*other, CHAT | {"response": REPLY["content"]} | empty)
    with pytest.raises(InputError, match=rf"line {len(other) + 1}.*(no gold|is empty)"):
        load_responses(Source(path=str(path)))


@pytest.mark.parametrize(
    "row",
    [
        CHAT | {"response": REPLY["content"] + "<|im_end|>"},
        CHAT | {"generations": [REPLY["content"], "5"]},
        {"question": "2+2?", "solution": REPLY["content"], "response": REPLY["content"]},
    ],
)
def test_a_copy_of_the_response_gives_no_gold(file, row):
    assert "no gold, but for the response's own" in call("grade", file(row), code=2).stderr


def test_a_last_reply_is_the_reference_if_a_response_differs_from_it(file, tmp_path):
    path = file(*(CHAT | {"response": reply["content"]} for reply in (REPLY, WRONG)))
    call("audit", "--responses", path, "--output", tmp_path / "out")
    assert report(tmp_path / "out")["metrics"]["accuracy"]["value"] == 0.5


@pytest.mark.parametrize("column", ["extra_info", "metadata", "reference"])
def test_a_solution_among_metadata_is_no_models_response(file, column):
    assert "no response" in refusal(file(SUM | {column: {"solution": "4"}}), "responses")


@pytest.mark.parametrize("mark", [{"label": False}, {"label": "FALSE"}, {"kto_tag": 0}])
@pytest.mark.parametrize("kind", ["conversations", "problems"])
def test_a_row_that_is_labelled_bad_gives_no_reply_and_no_gold(file, kind, mark):
    path = file(CHAT, {"messages": [USER, WRONG]} | mark)
    done = call("data", "convert", path, "--as", kind)
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == [1]
    assert "1 rows are left out" in done.stderr


def test_a_label_counts_beside_a_gold_too(file):
    rows = [SUM | {"response": "5", "label": False}, SUM]
    assert [row["id"] for row in convert(file(*rows), "conversations")] == [2]
    rows.append(SUM | {"solution": "Guess.", "kto_tag": False})
    assert [row["id"] for row in convert(file(*rows), "problems")] == [1, 2]


MARKS = [{"weight": 0}, {"loss_mask": False}, {"trainable": False}, {"train": "false"}]
MARKS += [{"loss": False}, {"loss_scale": 0.0}, {"masked": True}, {"label": False}]


@pytest.mark.parametrize("mark", MARKS)
def test_a_marked_reply_is_context_only(file, mark):
    bad, context = WRONG | mark, WRONG | {"weight": 0}
    rows = [[USER, bad, USER, REPLY], [USER, REPLY, USER, bad], [USER, bad]]
    path = file(*({"messages": turns, "answer": 4} for turns in rows))
    done = call("data", "convert", path, "--as", "conversations")
    assert [*map(json.loads, done.stdout.splitlines())] == [
        {"id": 1, "messages": [USER, context, USER, REPLY], "gold": "4"},
        {"id": 2, "messages": [USER, REPLY]},
    ]
    assert done.stderr.count(f"as their {next(iter(mark))} gives") == 2
    plain = convert(path, "conversations", "--ignore-column", *mark)
    assert plain[2]["messages"] == [USER, WRONG]


def test_a_mark_in_a_prompt_reaches_training_but_no_model_or_server(file):
    asked = [USER, WRONG | {"weight": 0}, USER]
    source = Source(path=str(file({"prompt": asked, "completion": [REPLY], "answer": 4})))
    [problem] = load_training(source, read_problem, 0)
    assert problem.prompt == [USER, WRONG, USER]
    assert plain_prompt(problem)[1] == WRONG
    assert conversation(problem, REPLY["content"]).messages == (*asked, REPLY)
    assert load_training(source, read_conversation, 0)[0].messages == (*asked, REPLY)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"weight": 0.5}, "'weight'"),
        ({"mask": True}, "'mask'"),
        ({"content": [{"type": "text", "text": "4", "train": False}]}, "'train'"),
        ({"train_detail": [{"begin_offset": 0, "train": False}]}, "'train_detail'"),
        ({"function_calls": "add(a=2)"}, "'function_calls'"),
        ({"images": ["a.png"]}, "'images'"),
        ({"content": [{"type": "image", "text": ""}, {"type": "text", "text": "4"}]}, "not text"),
        ({"content": [{"type": "tool_use", "content": "add"}]}, "not text"),
    ],
)
def test_a_turn_that_cannot_be_learnt_as_it_is_is_refused(file, extra, named):
    said = refusal(file({"messages": [USER, REPLY | extra]}), "conversations")
    assert re.search(f"line 1, field 'messages': turn 2 .*{named}", said)


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "reasoning", "text": "Hm.", "image": None},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"text": "Hm.", "thought": True},
    ],
)
def test_content_parts(file, thought):
    asked = USER | {"content": [{"type": "text", "value": "2+"}, "2?"]}
    said = REPLY | {"content": [thought, {"type": "output_text", "text": "4"}]}
    [found] = convert(file({"messages": [asked, said]}), "conversations")
    assert found["messages"] == [USER, REPLY | {"content": "<think>\nHm.\n</think>\n\n4"}]


@pytest.mark.parametrize(
    ("options", "gold"),
    [
        ({"A": "oak", "B": "tin"}, "B"),
        ({"B": "tin", "A": "oak", "C": None}, "tin"),
        ('{"a": "oak", "b": "tin"}', "B"),
        ({"1": "oak", "2": "tin"}, ["2"]),
    ],
)
def test_options_as_an_object(file, options, gold):
    [found] = convert(file({"question": "Metal?", "options": options, "answer": gold}), "choices")
    assert (found["choices"], found["gold"]) == (["oak", "tin"], 1)


def test_a_gold_in_a_list_is_its_item_unless_the_scorer_takes_lists(file, tmp_path):
    rows = [SUM | {"answer": gold} for gold in (["4"], [4, 4])]
    rows.append({"prompt": [USER], "reward_model": {"ground_truth": '["4"]'}})
    rows.append({"input": [USER], "solution": ["So \\boxed{4}."]})
    assert [row["gold"] for row in convert(file(*rows), "problems")] == ["4"] * 4
    assert load_training(Source(path=str(file(*rows))), read_problem, 0, "json")[0].gold == '["4"]'
    (path := tmp_path / "a.csv").write_text("question,answer\n2+2?,['4']\n")
    assert convert(path, "problems")[0]["gold"] == "4"
