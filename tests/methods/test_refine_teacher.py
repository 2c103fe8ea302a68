import re
from dataclasses import replace

import pytest

from refine_core import InputError, RefineError, grade
from refine_core.config.job import Endpoint
from refine_core.data.records import Problem
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.grading.trace import find_blocks
from refine_core.methods.refine.prompts import _TASKS
from refine_core.methods.refine.settings import Traces
from refine_core.methods.refine.teacher import Teacher
from refine_core.methods.refine.traces import read_traces, write_traces
from tests.helpers import POWER_TOWER, context_of
from tests.scripted_server import fault, reply

STAGES = {
    "Reply with one whole number": "score",
    "The work below is yours": "review",
    "following the notes": "solve",
    "step by step": "solve",
    "numbered plan": "plan",
    "List what": "facts",
    "restate": "understanding",
}
USUAL = {
    "understanding": reply("We need a sum."),
    "facts": reply("<facts>\n- two\n</facts>"),
    "plan": reply("1. Add."),
    "solve": reply(r"It is \boxed{4}.", reasoning="By <understanding> and <facts> I get 4."),
    "review": reply("Sound.\nConfidence: 9/10"),
}


def stage_of(request):
    return next(s for words, s in STAGES.items() if words in request["messages"][-1]["content"])


def teach(server, *changes, plain=False):
    """Trace one problem for each entry of `changes`, which replaces some of the usual replies."""

    def script(request):
        number = int(re.search(r"Q(\d+)", request["messages"][0]["content"])[1])
        return (USUAL | changes[number])[stage_of(request)]

    server.script = script
    teacher = Teacher(EndpointGenerator(Endpoint(model="m", url=server.url)), Traces(), 0)
    rows = [Problem(i, f"Q{i}", "4") for i in range(len(changes))]
    return (teacher.plain_traces if plain else teacher.six_block_traces)(rows)


def test_each_call_sees_the_earlier_blocks_and_only_the_solver_thinks(server):
    [made] = teach(server, {})
    found = grade(made.response, "4")
    assert (found.verdict, found.well_formed, found.confidence) == ("correct", True, 0.9)
    blocks = list(find_blocks(made.response).values())
    assert blocks[1:5] == [
        "- two",
        "1. Add.",
        "By <understanding> and <facts> I get 4.",
        r"It is \boxed{4}.",
    ]
    asked = [request["messages"][0]["content"] for request in server.requests]
    assert [sum(block in text for block in blocks) for text in asked] == [0, 1, 2, 3, 5]
    thinking = [r["chat_template_kwargs"]["enable_thinking"] for r in server.requests]
    assert thinking == [False, False, False, True, False]
    assert [r["max_tokens"] for r in server.requests] == [1536, 1536, 1536, 33792, 1536]


def test_faulty_traces_are_dropped_with_a_reason_and_cost_no_more_calls(server, tmp_path):
    cases = [
        ({}, None, False),
        ({"solve": reply("By <understanding>, the answer is 4.")}, None, False),
        ({"review": reply("Fine."), "score": reply("I would say 6 out of 10.")}, None, False),
        ({"facts": reply("- tw", "length")}, "facts cut off", False),
        ({"understanding": reply("")}, "understanding empty", False),
        ({"solve": reply(r"\boxed{5}", reasoning="hm")}, "wrong answer", True),
        ({"solve": reply(None, "length", reasoning=r"\boxed{4}?")}, "solution cut off", True),
        ({"solve": reply("I give up.")}, "no answer", True),
        ({"solve": reply(f"\\boxed{{{POWER_TOWER}}}")}, "unscored", False),
        ({"review": reply("Confidence: 99/10")}, "no score", False),
        ({"review": reply("Fine."), "score": reply("3 or 9")}, "no score", False),
        ({"review": fault(400, "too long")}, "request refused", False),
        ({"solve": fault(400, "too long")}, "request refused", False),
        ({"plan": reply(_TASKS["plan"])}, "plan repeats the instructions", False),
        ({"plan": reply("...")}, "malformed", False),
    ]
    traces = teach(server, *(change for change, _, _ in cases))
    assert [(t.dropped, t.hard) for t in traces] == [(reason, hard) for _, reason, hard in cases]
    assert all(grade(t.response, "4").verdict == "correct" for t in traces[:3])
    assert sum("Q4" in request["messages"][0]["content"] for request in server.requests) == 1
    context = replace(context_of(tmp_path, "refine"), stage="traces")
    summary = write_traces(traces, context)
    assert (summary["kept"], summary["hard"], summary["dropped"]["no score"]) == (3, 3, 2)
    assert read_traces(context) == traces
    with pytest.raises(RefineError, match="No trace is fit"):
        write_traces(traces[3:], context)


def test_scores_are_debiased_by_those_of_wrong_traces_too(server):
    wrong = {"solve": reply(r"\boxed{5}"), "review": reply("Shaky. Confidence: 3/10")}
    kept = teach(server, *[{}] * 4, *[wrong] * 4)[:4]
    assert [(t.original_score, t.score) for t in kept] == [(9, 3), (9, 3), (9, 9), (9, 9)]
    assert kept[0].response == kept[3].response.replace("9/10", "3/10")


def test_the_plain_baseline_makes_one_call_for_each_problem(server):
    right, wrong = teach(server, {}, {"solve": reply("5")}, plain=True)
    assert right.response.startswith("<think>By")
    assert (right.dropped, wrong.dropped, wrong.hard) == (None, "wrong answer", True)
    assert len(server.requests) == 2


@pytest.mark.parametrize("plain", [False, True])
def test_a_call_that_is_refused_for_every_problem_is_bad_input(server, plain):
    refused = {"solve": fault(400, "max_tokens is too large")}
    with pytest.raises(InputError, match="max_tokens is too large"):
        teach(server, refused, refused, plain=plain)
    assert [t.dropped for t in teach(server, refused, {}, plain=plain)] == ["request refused", None]
