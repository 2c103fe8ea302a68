"""Jobs with tools, their audits, `refine audit` and `refine ask`."""

import json
import os
import shutil
import subprocess

import pytest
import torch

from refine_core import InputError
from refine_core.cluster.bundle import Bundle
from refine_core.data.layouts.environments import read_environment_row
from refine_core.data.synthetic import calculator
from refine_core.user_code.functions import load_named
from tests.helpers import REFINE, ROOT, call, fields_of, job_of, jsonl, lines, refine, report, sets
from tests.scripted_server import fault, reply
from tests.tools.players import GAMES, demonstration, without_times
from tests.tools.test_toolbox import toolbox
from tests.training.tools import weights

COUNTER = f"{GAMES}:Counter"


def job_file(folder, model, **grpo):
    """All rows have one prompt, and differ in what only the environment sees."""
    shutil.copy(GAMES, folder)
    rows = [{"prompt": "1.", "target": number} for number in range(2, 22)]
    chats = [{"messages": demonstration(number).messages} for number in range(4)]
    how = {"environment": "games.py:Counter", "max_turns": 3, "max_completion_length": 200}
    how |= {"batch_size": 8, "max_steps": 2, "learning_rate": 1e-4, "temperature": 0.7}
    job = {"name": "t", "method": "grpo", "model": model, "precision": "fp32", "output": "run"}
    job["data"] = {"train": str(jsonl(folder / "train.jsonl", rows[:14]))}
    job["data"]["eval"] = str(jsonl(folder / "eval.jsonl", rows[13:]))
    job["sft"] = {"data": str(jsonl(folder / "chats.jsonl", chats)), "batch_size": 4}
    job["grpo"] = how | {"eval_size": 1} | grpo
    job["audit"] = {"max_tokens": 200, "temperature": 0.7, "batch_size": 4, "baselines": ["sft"]}
    (folder / "job.yaml").write_text(json.dumps(job))
    return "job.yaml"


@pytest.fixture(scope="module")
def folder(caller, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    refine("run", job_file(folder, caller, rewards=["games.py:total"]), cwd=folder)
    return folder


def test_the_audit_plays_the_episodes_of_training(folder):
    found, rows = report(folder / "run/audit"), lines(folder / "run/audit/responses.jsonl")
    assert found["problems"] == 7
    assert found["metrics"]["train_overlap_rate"]["value"] == pytest.approx(1 / 7)
    assert found["metrics"]["tool_calls"]["value"] >= 1
    assert found["baselines"]["sft"]["reward"]["value"] is not None
    pairs = zip(rows, range(15, 22), strict=True)
    sound = [(row, target) for row, target in pairs if not row["scores"]["tool_error_rate"]]
    assert sound
    for row, target in sound:
        turns = row["episode"]["turns"]
        added = [
            call["function"]["arguments"]["n"] for t in turns for call in t.get("tool_calls", ())
        ]
        assert row["question"] == "1. Go."
        assert row["scores"]["tool_calls"] == len(added)
        assert row["scores"]["reward"] == sum(added) - abs(sum(added) - target)
    assert "add {&#34;n&#34;: " in (folder / "run/audit/report.html").read_text()
    assert (
        json.loads((folder / "run/run.json").read_text())["stages"]["grpo"]["summary"]["held_out"]
        == 1
    )


def test_the_rewards_of_an_environment_are_audited_for_hacking_on_unseen_rows(folder):
    [audit] = report(folder / "run/audit")["hacking"]
    assert (audit["start"], audit["problems"]) == ("sft", 6)
    assert audit["weights"] == {"total": 1, "Counter": 1}
    rows = lines(folder / "run/audit/responses.jsonl")[1:]
    earned = [row["scores"]["environment_reward"] for row in rows]
    figures = audit["figures"]
    assert figures["Counter.reward"]["end"]["value"] == pytest.approx(sum(earned) / 6)
    assert figures["total.reward"]["start"]["n"] == 6
    assert figures["reward_area"]["end"]["reason"] == "an episode with tools is not cut short"
    assert audit["undecided"] == "the problems have no gold answers"


def test_its_responses_are_audited_again_with_their_turns_and_compared(folder, tmp_path):
    responses, scorer = folder / "run/audit/responses.jsonl", f"{GAMES}:called_twice"
    call("audit", "--responses", responses, "--scorer", scorer, "--output", tmp_path)
    rows = lines(tmp_path / "responses.jsonl")
    twice = [len(row["episode"]["turns"]) == 5 for row in lines(responses)]
    assert [row["verdict"] == "correct" for row in rows] == twice
    assert len({*twice}) == 2
    assert report(tmp_path)["problems"] == 7
    call("compare", folder / "run/audit/sft", folder / "run/audit", "--output", tmp_path / "both")
    assert report(tmp_path / "both")["metrics"]["reward"]["n"] == 7


def test_ask_shows_an_episode(folder, monkeypatch):
    monkeypatch.chdir(folder)
    shown = call("ask", "run", "1.", "--row", '{"target": 40}').stdout.splitlines()
    assert shown[0] == "question: 1. Go."
    number = json.loads(shown[1].removeprefix("call: add "))["n"]
    assert shown[2] == f"result: {number}"
    assert -40 < float(shown[-1].removeprefix("reward: ")) < -30
    assert "Write a JSON object" in call("ask", "run", "1.", "--row", "[", code=2).stderr


def test_a_changed_environment_does_not_pass_for_the_old_one(folder, tmp_path):
    shutil.copytree(folder, own := tmp_path / "own")
    (own / "games.py").write_text(GAMES.read_text().replace("-abs(", "abs("))
    assert (
        "the content of sft.environment has changed"
        in refine("run", "job.yaml", cwd=own, code=2).stderr
    )


def test_check_resets_the_environment_before_any_training(caller, tmp_path):
    done = refine(
        "check", job_file(tmp_path, caller, environment="games.py:Broken"), cwd=tmp_path, code=2
    )
    assert "the environment's reset failed: KeyError: 'board'" in done.stderr


def test_an_environment_needs_no_prompts_and_an_outage_is_no_wrong_answer(caller, tmp_path):
    flags = ["--environment", f"{GAMES}:Flaky", "--scorer", f"{GAMES}:called_twice"]
    flags += ["--data", "builtin:seeds", "--max-eval", 8, "--max-tokens", 200, "--temperature", 0]
    call("audit", "--model", caller, *flags, "--output", tmp_path)
    rows = lines(tmp_path / "responses.jsonl")
    lost = [bool(row["episode"]["fault"]) for row in rows]
    assert [row["verdict"] == "unscored" for row in rows] == lost
    assert report(tmp_path)["metrics"]["accuracy"]["n"] == lost.count(False) > 0
    assert any(lost)
    for name in ("environment_reward", "length_characters", "truncated_rate"):
        assert report(tmp_path)["metrics"][name]["n"] == lost.count(False)
    flags[1] = f"{GAMES}:Broken"
    done = call("audit", "--model", caller, *flags, "--output", tmp_path / "none", code=175)
    assert "no episode of a batch, as the environment's reset failed" in done.stderr


def test_beside_a_prompt_no_other_column_is_shown():
    row = {"prompt": [{"role": "user", "content": "Play."}], "problem": "secret", "input": "x"}
    found = read_environment_row(fields_of(row, "rows.jsonl, line 1"), 1)
    assert (found.prompt, found.columns["problem"]) == (row["prompt"], "secret")


def test_a_served_model_plays_through_the_api(server, tmp_path):
    def script(request):
        last = request["messages"][-1]
        if last["content"] == "6":
            return fault(400, "This model's maximum context length is 9 tokens.")
        if last["role"] == "tool":
            assert last["tool_call_id"] == request["messages"][1]["tool_calls"][0]["id"]
            return reply(f"It is {last['content']}.")
        function = {"name": "add", "arguments": last["content"]}
        return reply(
            None, "tool_calls", tool_calls=[{"id": "x", "type": "function", "function": function}]
        )

    server.script = script
    rows = [{"question": text, "gold": "5"} for text in ('{"n": 5}', '{"n": 6}', '{"n"')]
    flags = ["--data", jsonl(tmp_path / "rows.jsonl", rows), "--tool", f"{GAMES}:add"]
    flags += ["--model", "m", "--endpoint", server.url, "--max-tokens", 20]
    call("audit", *flags, "--output", tmp_path / "audit")
    found = lines(tmp_path / "audit/responses.jsonl")
    assert [row["verdict"] for row in found] == ["correct", "wrong", "wrong"]
    assert [row["truncated"] for row in found] == [False, True, False]
    assert [row["scores"]["tool_error_rate"] for row in found] == [0, 0, 1]
    assert {request["tools"][0]["function"]["name"] for request in server.requests} == {"add"}
    assert {request["max_tokens"] for request in server.requests} == {20, 13}


def test_the_audit_takes_the_tools_of_training_unless_it_has_its_own():
    grpo = {"tools": "a.py:f", "max_turns": 3}
    assert job_of("grpo", grpo=grpo).audit.model_dump(include={*grpo}) == grpo | {
        "tools": ["a.py:f"]
    }
    assert not job_of("grpo", grpo=grpo, audit={"tools": []}).audit.has_tools
    assert job_of("sft", sft={"environment": "a.py:E"}).audit.environment == "a.py:E"


@pytest.mark.parametrize(
    ("method", "keys", "said"),
    [
        (
            "grpo",
            {"grpo": {"tools": "pyton"}},
            r"^job.yaml: grpo.tools.0: .* Did you mean 'python'",
        ),
        ("ppo", {"ppo": {"environment": "Game"}}, "^job.yaml: ppo.environment: 'Game' names no"),
        ("grpo", {"grpo": {"rewards": []}}, "rewards is empty"),
        ("grpo", {"grpo": {"tools": "python"}, "audit": {"probes": "hints"}}, "Remove `probes`"),
        ("hindsight", {"audit": {"tools": "python"}}, "call no tools"),
        ("refiner", {"audit": {"tools": "python"}}, "tools has no effect"),
    ],
)
def test_wrong_settings(method, keys, said):
    with pytest.raises(InputError, match=said):
        job_of(method, **keys)


def test_a_job_with_the_python_tool_is_refused_where_there_is_no_sandbox(tmp_path):
    command = [
        *REFINE,
        "run",
        "jobs/smoke/grpo.yaml",
        *sets("grpo.tools=python"),
        "--output",
        tmp_path,
    ]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PATH": ""}, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "no `bwrap` on the PATH" in done.stderr
    assert not (tmp_path / "grpo").exists()


def test_tools_travel_to_a_cluster(monkeypatch):
    monkeypatch.chdir(ROOT)
    tools = ["python", "jobs/laptop/tools.py:calculator"]
    job = job_of("grpo", grpo={"tools": tools, "environment": COUNTER}, audit={"environment": None})
    sent = Bundle(job, "s3://b/u", imports=False)
    assert {*sent.files} == {"jobs/laptop/tools.py", "tests/tools/games.py"}
    assert sent.job["audit"] == {"tools": tools, "environment": None}


def test_the_calculator_solves_its_demonstrations_and_runs_no_code():
    work_out = load_named(f"{ROOT}/jobs/laptop/tools.py:calculator", "tool")
    for row in calculator.demonstrations("train", 40, 0):
        [made] = row["messages"][1]["tool_calls"]
        assert work_out(**made["function"]["arguments"]) == row["gold"]
    for expression in ("__import__('os')", "9**9**9"):
        with pytest.raises(ValueError, match="use only numbers"):
            work_out(expression)
    trained = {row["question"] for row in calculator.problems("train", 5000, 0)}
    assert trained.isdisjoint(row["question"] for row in calculator.problems("eval", 5000, 0))


@pytest.mark.real
def test_two_ranks_play_what_one_does(caller, tmp_path):
    job = job_file(tmp_path, caller)
    for ranks in (1, 2):
        refine(
            "run",
            job,
            "--output",
            ranks,
            "--nproc",
            ranks,
            *sets("sft=null", "audit.baselines=[]"),
            cwd=tmp_path,
        )
    one, two = (without_times(lines(tmp_path / f"{n}/grpo/metrics.jsonl")) for n in (1, 2))
    for name in ("reward", "tools/turns", "completions/mean_length", "grad_norm"):
        assert [row[name] for row in two] == pytest.approx([row[name] for row in one], rel=1e-3)
    assert torch.allclose(weights(tmp_path / "1/grpo"), weights(tmp_path / "2/grpo"), atol=1e-4)
    episodes = [
        [r["episode"] for r in lines(tmp_path / f"{n}/audit/responses.jsonl")] for n in (1, 2)
    ]
    assert episodes[0] == episodes[1]


def test_a_rows_own_tools_are_shown_and_its_calls_read_but_not_run(caller, tmp_path):
    tools = toolbox(environment="Counter").schemas
    rows = [{"question": f"{n}. Go.", "gold": "1", "tools": tools} for n in range(4)]
    flags = ["--data", data := jsonl(tmp_path / "rows.jsonl", rows), "--temperature", 0]
    call("audit", "--model", caller, *flags, "--max-tokens", 99, "--output", tmp_path / "audit")
    for row in lines(tmp_path / "audit/responses.jsonl"):
        [turn] = row["episode"]["turns"]
        assert turn["tool_calls"][0]["function"]["name"] == "add"
    refused = refine("check", "jobs/smoke/refine.yaml", *sets(f"data.train={data}"), code=2)
    assert "has tools, which a six-block trace cannot call" in refused.stderr
