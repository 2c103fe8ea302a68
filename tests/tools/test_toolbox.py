"""What the model reads after a call, whatever the tool does."""

import asyncio
import gc
import pkgutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from refine_core import InputError
from refine_core.config.ranks import reserve_port
from refine_core.config.tools import ToolUse
from refine_core.data.records import Problem
from refine_core.generation.tool_calls import call_of
from refine_core.rollouts.tools import calling
from refine_core.rollouts.tools.calling import Call, Caller, ToolTimeout
from refine_core.rollouts.tools.toolbox import Toolbox
from refine_core.user_code.functions import event_loop
from tests.scripted_server import fault
from tests.tools.players import GAMES

LATE = "Error: it did not finish within 0.3 seconds"


def toolbox(*tools, environment=None, **settings):
    specs = [name if name == "python" else f"{GAMES}:{name}" for name in tools]
    return Toolbox(
        ToolUse(tools=specs, environment=environment and f"{GAMES}:{environment}", **settings)
    )


def call_all(limit, calls):
    return (caller := Caller(limit)).wait_for(partial(caller.start_all, calls))


def answered(box, *calls):
    """Each call is another episode's."""
    episodes = box.start([Problem(0, "q", None)] * len(calls), range(len(calls)), 0)
    for episode, call in zip(episodes, calls, strict=True):
        episode.calls = [call]
    return [own["content"] for [own] in box.answer_calls(episodes, 0)], episodes


@pytest.mark.parametrize("tool", ["act", "act_async"])
@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raises", "Error: ZeroDivisionError: division by zero"),
        ("exits", "Error: SystemExit: 0"),
        ("sleeps", LATE),
        ("swallows", LATE),
        ("spins", LATE),
        ("computes", LATE),
    ],
)
def test_a_tool_that_raises_or_hangs_gives_an_error_and_harms_no_other_call(tool, how, said):
    calls = [call_of(tool, {"how": each}) for each in ("fine", how, "fine")]
    results, episodes = answered(toolbox(tool, tool_timeout=0.3), *calls)
    assert results == ["fine", said, "fine"]
    assert [(each.tool_errors, each.fault) for each in episodes] == [
        (0, None),
        (1, None),
        (0, None),
    ]
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_an_endless_wait_or_query_is_ended():
    calls = call_of("act_async", {"how": "waits"}), call_of("act", {"how": "queries for ever"})
    box = toolbox("act", "act_async", tool_timeout=0.3)
    gc.freeze()
    assert answered(box, *calls)[0] == [LATE, LATE]


@pytest.mark.parametrize("place", ["asyncio.wait", "meter.made_progress"])
def test_a_stall_outside_the_tools_ends_no_call_and_no_run(place):
    stalled = pkgutil.resolve_name(target := f"{calling.__name__}.{place}")

    def stalling(*given, **named):
        time.sleep(0.35)
        return stalled(*given, **named)

    calls = call_of("act_async", {"how": "fine"}), call_of("act", {"how": "sleeps"})
    with patch(target, stalling):
        assert answered(toolbox("act", "act_async", tool_timeout=0.3), *calls)[0] == ["fine", LATE]


def test_an_async_call_does_not_pay_for_one_that_swallowed_its_timeout():
    async def working(seconds):
        await asyncio.sleep(0)
        try:
            time.sleep(seconds)
        except ToolTimeout:
            return "interrupted"
        return "done"

    calls = [Call("working", partial(working, seconds)) for seconds in (3600, 0.15)]
    assert [each.value for each in call_all(1, calls)] == ["interrupted", "done"]


def test_a_task_that_a_tool_starts_is_ended_too():
    async def blocking():
        time.sleep(3600)

    async def starting():
        return await asyncio.create_task(blocking())

    assert isinstance(call_all(0.1, [Call("starting", starting)])[0].error, ToolTimeout)


def test_a_call_that_ends_after_all_others_sets_no_alarm():
    """Nothing would handle its signal, which ends the process."""
    released, tasks = asyncio.Event(), []

    async def lingering():
        tasks.append(asyncio.current_task())
        try:
            await asyncio.Event().wait()
        finally:
            await released.wait()

    assert isinstance(call_all(0.3, [Call("lingering", lingering)])[0].error, ToolTimeout)
    released.set()
    event_loop().run(asyncio.wait(tasks))
    assert signal.setitimer(signal.ITIMER_REAL, 0) == (0, 0)


def test_calls_that_hang_in_threads_hold_up_no_later_one():
    box, hung = toolbox("act_async", tool_timeout=0.3), {"how": "waits in a thread"}
    assert answered(box, *[call_of("act_async", hung)] * 40)[0] == [LATE] * 40
    assert event_loop().run(asyncio.wait_for(asyncio.to_thread(str, 1), 60)) == "1"


def test_a_flood_is_cut_and_said_to_be():
    [text], [episode] = answered(
        toolbox("act", max_tool_output=100), call_of("act", {"how": "floods"})
    )
    cut = "\n[Error: the output is too long. 9,999,901 characters are cut.]\n"
    assert (text, episode.tool_errors) == ("a" * 50 + cut + "a" * 49 + "z", 1)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (call_of("act", {"how": "queries"}), "7"),
        (call_of("act", {"how": "has a loop of its own"}), "fine"),
        (call_of("act", {"how": "gives blocks"}), "onetwo"),
        (call_of("act", {"how": "gives half a character"}), "?"),
        (call_of("akt", {}), "Error: there is no tool 'akt'. Did you mean 'act'?"),
        (call_of("act", {"who": 1}), "Error: TypeError: act() got an unexpected keyword argument"),
        (None, "Error: the call cannot be read. Write it again."),
    ],
)
def test_other_calls(call, said):
    assert answered(toolbox("act"), call)[0][0].startswith(said)


@pytest.mark.parametrize("name", ["reset", "get_reward", "_is_no_tool", "nor_is_this", "__init__"])
def test_only_public_methods_can_be_called(name):
    box = toolbox(environment="Counter")
    assert [schema["function"]["name"] for schema in box.schemas] == ["add"]
    assert [*box.schemas[0]["function"]] == ["name", "description", "parameters"]
    assert "there is no tool" in answered(box, call_of(name, {}))[0][0]


def test_async_calls_run_side_by_side():
    assert answered(toolbox("meet"), *[call_of("meet", {"count": 5})] * 5)[0] == ["met"] * 5


def test_a_service_that_is_down_or_busy_is_not_the_models_fault(server):
    port, server.get_faults = int(server.url.split(":")[2][:-3]), [fault(503), fault(404)]
    calls = [call_of("act", {"how": "", "port": own}) for own in (reserve_port(), port, port)]
    calls.append(call_of("act", {"how": "finds no host"}))
    calls.append(call_of("act", {"how": "openai", "port": reserve_port()}))
    results, episodes = answered(toolbox("act"), *calls)
    assert [bool(each.fault) for each in episodes] == [True, True, False, True, True]
    assert "404" in results[2]


@pytest.mark.parametrize("kind", ["Counter", "AsyncCounter"])
def test_a_group_gets_one_task_and_each_episode_its_own_environment(kind):
    box, problems = toolbox(environment=kind), [Problem(i // 3, "q", None) for i in range(30)]
    targets = [each.environment.target for each in box.start(problems, range(30), 0)]
    assert targets[::3] == targets[1::3] == targets[2::3]
    assert len(set(targets)) == 3
    assert len({id(each) for each in box.environments}) == 30
    box.start(problems[:5], range(5), 1)
    assert len(box.environments) == 30


def test_reset_gets_only_the_columns_that_it_takes():
    problem = Problem(0, "q", None, columns={"target": 9, "other": 1})
    [episode] = toolbox(environment="Strict").start([problem], [0], 0)
    assert (episode.environment.target, episode.problem.question) == (9, "q")
    [episode] = toolbox(environment="Strict").start([replace(problem, question="")], [0], 0)
    assert episode.fault == "the row 0 has no prompt, and `reset` returned none"


@pytest.mark.parametrize(
    ("tools", "environment", "said"),
    [
        (["undescribed"], None, "undescribed cannot be described to the model: .* no docstring"),
        (["add"], "Counter", "two tools named 'add'"),
        (["ad"], None, "has no function 'ad'. Did you mean 'add'"),
        ([], "add", "Cannot make the environment .* missing 1 required"),
    ],
)
def test_a_wrong_tool_is_refused_with_the_cause(tools, environment, said):
    with pytest.raises(InputError, match=said):
        _ = toolbox(*tools, environment=environment).schemas


def test_python_runs_in_the_sandbox(sandbox, tmp_path):
    (planted := tmp_path / "planted").write_text("secret")
    programs = ["print(2**70)", f"print(open({str(planted)!r}).read())"]
    results, episodes = answered(
        toolbox("python"), *(call_of("python", {"code": x}) for x in programs)
    )
    assert results[0] == f"{2**70}\n"
    assert results[1].startswith("Error: ")
    assert "FileNotFoundError" in results[1]
    assert [each.tool_errors for each in episodes] == [0, 1]


STUCK = """
import signal, time
from refine_core.rollouts.tools import calling

def deaf():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    time.sleep(3600)

calling._STUCK_SECONDS = 0
calling.Caller(0.1).start(calling.Call("deaf", deaf), print)
"""


def test_a_tool_that_no_signal_reaches_ends_the_run_by_its_name():
    done = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True)
    assert done.returncode == 1
    assert "The tool deaf is past tool_timeout, and cannot be interrupted" in done.stderr


def test_the_time_between_two_polls_is_not_held_against_a_call():
    async def chatty():
        for _ in range(30):
            await asyncio.sleep(0.001)

    caller, outcomes = Caller(0.5), []
    caller.start(Call("chatty", chatty), outcomes.append)
    while not outcomes:
        caller.poll(0)
        time.sleep(0.02)
    assert outcomes[0].error is None
    assert outcomes[0].seconds > 0.5


def test_a_call_that_blocks_while_an_async_reward_waits_is_ended():
    async def blocking():
        time.sleep(3600)

    caller, outcomes = Caller(0.1), []
    caller.start(Call("blocking", blocking), outcomes.append)
    event_loop().run(asyncio.sleep(0.01))
    while not outcomes:
        caller.poll()
    assert isinstance(outcomes[0].error, ToolTimeout)
