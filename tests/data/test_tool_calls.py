"""Conversations with tool calls, in the layouts that people have."""

import datetime
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from refine_core.audit.metrics.catalog import Catalog
from refine_core.audit.report.responses_file import read_rows
from refine_core.config.job import Source
from refine_core.data.layouts.problems import read_asked, read_conversation, read_problem
from refine_core.data.sources import load_eval, load_training
from tests.data.test_columns import refusal
from tests.data.test_kinds import convert
from tests.helpers import call, jsonl


def schema(name, *arguments):
    properties = {argument: {"type": "integer"} for argument in arguments}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def wrapped(function, **more):
    return more | {"type": "function", "function": function}


def calling(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": [*calls]} | more


def result(content, **more):
    return {"role": "tool", "content": content} | more


def shared(*turns):
    return [{"from": role, "value": value} for role, value in turns]


ADD, NEG = {"name": "add", "arguments": {"a": 2, "b": 2}}, {"name": "neg", "arguments": {"x": 4}}
ADD_TEXT, NEG_TEXT = (own | {"arguments": json.dumps(own["arguments"])} for own in (ADD, NEG))
BARE = [schema("add", "a", "b"), schema("neg", "x")]
TOOLS = [*map(wrapped, BARE)]
USER, REPLY = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "\\boxed{4}"}
BOTH = calling(wrapped(ADD), wrapped(NEG))
RESULTS = [result("4", name="add"), result("-4", name="neg")]
TURNS = [USER, BOTH, *RESULTS, REPLY]
ROW = {"messages": TURNS, "tools": TOOLS}
SHARED_CALLS = [("human", "2+2?"), ("function_call", json.dumps([ADD, NEG]))]
LAYOUTS = {
    "transformers": ROW,
    "all as JSON text": {"messages": json.dumps(TURNS), "tools": json.dumps(TOOLS)},
    "results by name": ROW | {"messages": [USER, BOTH, *RESULTS[::-1], REPLY]},
    "no wrappers, names or content": {
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [ADD, NEG_TEXT]},
            *(result(4), result([{"type": "text", "text": "-4"}])),
            REPLY,
        ],
        "functions": BARE,
    },
    **{
        f"LlamaFactory, {name}": {
            "conversations": shared(*SHARED_CALLS, ("observation", both), ("gpt", "\\boxed{4}")),
            "tools": json.dumps(BARE),
        }
        for name, both in [
            ("a list", "[4, -4]"),
            ("joined", "4\n</tool_response>\n<tool_response>\n-4"),
        ]
    },
    "ms-swift": {
        "messages": [
            USER,
            *({"role": "tool_call", "content": json.dumps(own)} for own in (ADD, NEG)),
            *({"role": "tool_response", "content": own} for own in ("4", "-4")),
            REPLY,
        ],
        "tools": [*map(json.dumps, TOOLS)],
    },
    "a completion of turns": {"prompt": [USER], "completion": TURNS[1:], "tools": TOOLS},
    "a prompt of text": {"prompt": "2+2?", "completion": TURNS[1:], "tools": TOOLS},
    "a prompt with the results": {"prompt": TURNS[:-1], "completion": [REPLY], "tools": TOOLS},
}


@pytest.fixture
def file(tmp_path):
    return lambda *rows: jsonl(tmp_path / "a.jsonl", rows)


def read(path, layout=read_conversation, **options):
    return load_training(Source(path=str(path), **options), layout, 0)


@pytest.mark.parametrize("row", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_conversation(file, row):
    [found] = read(file(row))
    assert ([*found.messages], found.tools) == (TURNS, TOOLS)
    asked = found.last_question()
    assert (asked.prompt, asked.solution, asked.tools) == ([USER], REPLY["content"], TOOLS)
    assert len(read(file(row), read_asked)) == 1
    assert "conversations" in call("data", "inspect", file(row)).stdout


def test_openai_results_find_their_calls_by_id(file):
    calls = [wrapped(ADD_TEXT, id="c1"), wrapped(NEG_TEXT, id="c2")]
    given = [result("-4", tool_call_id="c2"), result("4", tool_call_id="c1")]
    [found] = read(
        file({"messages": [USER, calling(*calls, content=None, weight=0), *given, REPLY]})
    )
    assert found.messages[1:4] == (
        calling(wrapped(ADD, id="c1"), wrapped(NEG, id="c2"), weight=0),
        result("4", name="add", tool_call_id="c1"),
        result("-4", name="neg", tool_call_id="c2"),
    )


def test_the_old_function_call_and_an_empty_result(file):
    old = {"role": "assistant", "content": "Adding.", "function_call": ADD_TEXT}
    turns = [USER, old, {"role": "function", "name": "add", "content": ""}, REPLY]
    [found] = read(file({"messages": turns}))
    assert found.messages[1:3] == (calling(wrapped(ADD), content="Adding."), result("", name="add"))


def test_a_conversation_may_end_in_a_call(file):
    path = file({"conversations": shared(*SHARED_CALLS)})
    [found] = read(path)
    assert (found.messages, found.last_question().solution) == ((USER, BOTH), None)
    assert "no gold" in refusal(file({"messages": [USER, BOTH | {"content": "Wait"}]}), "problems")


def test_nulls_that_parquet_adds_are_dropped(tmp_path, file):
    table = pa.Table.from_pylist([ROW])
    assert table.to_pylist() != [ROW]
    pq.write_table(table, path := tmp_path / "a.parquet")
    for own in (path, file(*table.to_pylist())):
        [found] = read(own)
        assert ([*found.messages], found.tools) == (TURNS, TOOLS)


def test_a_null_that_was_meant_is_kept_and_reads_back(file):
    tool = wrapped({"name": "add", "parameters": {"properties": {"a": {"default": None}}}})
    turn = calling(wrapped({"name": "add", "arguments": {"a": None}}))
    printed = convert(
        file({"messages": [USER, turn], "tools": json.dumps([tool])}), "conversations"
    )
    [found] = read(file(*printed))
    assert (found.messages[1], found.tools) == (turn, [tool])


def test_a_date_in_parquet_is_refused(tmp_path):
    turn = calling({"name": "book", "arguments": {"day": datetime.date(2024, 5, 1)}})
    pq.write_table(
        pa.Table.from_pylist([{"messages": [USER, turn]}]), path := tmp_path / "a.parquet"
    )
    assert "turn 2 holds a date" in refusal(path, "conversations")


def test_ignored_tools_are_not_offered_and_stay_in_the_columns(file):
    [found] = read(file(ROW), ignore_columns=["tools"])
    assert (found.tools, found.columns) == ([], ROW)


def test_tools_outlast_the_mixing_of_sources(file):
    sources = [Source(path=str(file(ROW)), name=name) for name in "ab"]
    assert [own.tools for own in load_eval(sources, read_problem, 0, None)] == [TOOLS, TOOLS]


def test_a_column_of_another_name_can_be_the_tools(file):
    path = file({"messages": TURNS, "available_tools": BARE})
    assert "--column tools=available_tools" in refusal(path, "conversations")
    assert read(path, columns={"tools": "available_tools"})[0].tools == TOOLS


def test_a_problem_keeps_earlier_calls_and_reads_back(file):
    path = file(ROW | {"messages": TURNS * 2})
    [first], printed = read(path, read_problem), convert(path, "problems")
    for found in (first, *read(file(*printed), read_problem)):
        assert (found.prompt, found.gold, found.tools) == ([*TURNS, USER], "4", TOOLS)


def test_an_audit_keeps_earlier_calls_and_can_be_audited_again(file, tmp_path):
    path = file(ROW | {"messages": TURNS * 2, "gold": 4})
    for name in ("first", "second"):
        call("audit", "--responses", path, "--output", tmp_path / name)
        [row] = read_rows(tmp_path / name, Catalog())
        assert ([*row.response.context], row.grade.verdict) == (TURNS, "correct")
        path = tmp_path / name / "responses.jsonl"


def test_a_tools_result_is_never_graded_as_the_response(file):
    row = {"prompt": [USER], "completion": [calling(ADD), result("4")], "gold": 4}
    assert convert(file(row), "responses")[0]["response"] == ""


@pytest.mark.parametrize(
    ("turns", "said"),
    [
        (
            [calling(ADD | {"arguments": '{"a": 2'})],
            "turn 2 has broken JSON as arguments for 'add'",
        ),
        ([calling(ADD | {"arguments": "[2, 2]"})], "turn 2 has the arguments [2, 2]"),
        (
            [calling(ADD | {"arguments": "[" * 10**5})],
            "turn 2 has arguments for 'add' of more than",
        ),
        ([calling(ADD | {"arguments": '{"a": "\\ud800"}'})], "half a character"),
        ([calling({"arguments": {"a": 2}})], "turn 2 has a call that names no function"),
        ([{"from": "function_call", "value": "add(2, 2)"}], "turn 2 has broken JSON as a call"),
        ([{"from": "function_call", "value": "[]"}], "turn 2 has no call"),
        ([result("4"), REPLY], "turn 2 is a tool's result, but no call"),
        ([calling(ADD), result("4"), result("4"), REPLY], "turn 4 is a tool's result, but no"),
        ([calling(ADD), result("4", name="neg"), REPLY], "turn 3 is a tool's result ['neg']"),
        ([calling(ADD | {"id": "a"}), result("4", tool_call_id="b")], "turn 3 is a tool's result"),
        ([calling(ADD), result(None), REPLY], "turn 3 is a result without `content`"),
        ([calling(ADD), USER, REPLY], "turn 2 calls 'add', but no result follows"),
        ([BOTH, result("4"), REPLY], "turn 2 calls 'neg', but no result follows"),
        ([calling(ADD), result("4"), USER, REPLY], "turn 4 follows a tool's result"),
        ([calling(ADD), result("4")], "must end with a turn of the"),
        ([REPLY, USER | {"tool_calls": [ADD]}, REPLY], "turn 3 has tools or calls in 'tool_calls'"),
    ],
)
@pytest.mark.parametrize("kind", ["conversations", "prompts"])
def test_a_bad_turn_is_named(file, turns, said, kind):
    found = refusal(file({"messages": [USER, *turns]}), kind)
    assert "line 1, field 'messages'" in found
    assert said in found


@pytest.mark.parametrize("tools", ["a hammer", [{"description": "Adds."}], ["add"], 3])
def test_bad_tools_are_refused_until_they_are_ignored(file, tools):
    path = file(ROW | {"tools": tools})
    assert "line 1, field 'tools'" in (said := refusal(path, "conversations"))
    assert "--ignore-column tools" in said
    assert convert(path, "conversations", "--ignore-column", "tools")[0]["messages"] == TURNS


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": TURNS, "rejected": [USER, REPLY]},
        {"chosen": shared(*SHARED_CALLS), "rejected": [USER, REPLY]},
        {"prompt": [*TURNS, USER], "chosen": "4", "rejected": "5"},
        {"messages": [*TURNS, USER], "chosen": "4", "rejected": "5"},
        {"prompt": [USER], "completion": TURNS[1:], "label": True},
    ],
)
def test_preferences_refuse_tool_turns(file, row):
    said = refusal(file(row), "preferences")
    assert "tool" in said.partition("line 1, field")[2]
