"""A key reaches only the server that it was set for."""

import json
import socket

import pytest

from refine_core import InputError, load_job, run_job
from refine_core.config.job import Endpoint
from refine_core.generation.api_keys import key_for
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.models import Models
from refine_core.methods.refiner.prompts import Request
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.storage.workspace import Workspace
from tests.generation.test_endpoint import ask
from tests.helpers import ROOT, call, job_of, sets, trace
from tests.scripted_server import ScriptedServer, fault, reply

REFINE = ROOT / "jobs/smoke/refine.yaml"


@pytest.fixture
def other():
    with ScriptedServer() as running:
        yield running


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFINE_API_KEY", "first")
    monkeypatch.setenv("OTHER_KEY", "second")
    monkeypatch.setattr("refine_core.runs.checks.checkup._check_model", lambda *_: None)


def keys(server):
    return {headers["Authorization"].removeprefix("Bearer ") for headers in server.headers}


def served(url, **more):
    return json.dumps({"model": "m", "url": url} | more)


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("method", "key"),
    [
        ("refine", "teacher=%s"),
        ("crystal", "teacher=%s"),
        ("grpo", "grpo.rewards=[{judge: %s}]"),
    ],
)
def test_a_key_that_may_be_either_servers_is_refused_before_any_request(
    server, other, command, method, key
):
    own = sets(key % served(server.url), f"judge={served(other.url)}")
    said = call(command, ROOT / f"jobs/smoke/{method}.yaml", *own, code=2).stderr
    assert "would go to several servers" in said
    assert "its own api_key_env" in said
    assert server.headers == other.headers == []


@pytest.mark.parametrize(
    ("teacher", "judge", "expected"),
    [
        ({}, {"api_key_env": "OTHER_KEY"}, ("first", "second")),
        ({"api_key_env": None}, {}, ("none", "first")),
        ({"api_key_env": "REFINE_API_KEY"}, {"api_key_env": "REFINE_API_KEY"}, ("first", "first")),
    ],
)
def test_each_server_gets_the_key_that_it_names(server, other, teacher, judge, expected):
    own = (f"teacher={served(server.url, **teacher)}", f"judge={served(other.url, **judge)}")
    call("check", REFINE, *sets(*own))
    assert (*keys(server), *keys(other)) == expected


def test_one_server_for_all_and_servers_without_a_key_need_no_setting(server, other, monkeypatch):
    call("check", REFINE, *sets(f"teacher={served(server.url)}", f"judge={served(server.url)}"))
    assert keys(server) == {"first"}
    monkeypatch.delenv("REFINE_API_KEY")
    call("check", REFINE, *sets(f"teacher={served(server.url)}", f"judge={served(other.url)}"))


def test_the_servers_of_the_platform_share_its_key(monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "unknown")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    own = (f"{name}={served(f'http://refine-{name}:8000/v1')}" for name in ("teacher", "judge"))
    call("check", REFINE, *sets(*own))


def test_the_key_goes_only_to_the_listed_hosts(server, other, monkeypatch):
    monkeypatch.setenv("REFINE_API_KEY_HOSTS", f"gpu-*, {server.url.split('/')[2]}")
    call("check", REFINE, *sets(f"teacher={served(server.url)}", f"judge={served(other.url)}"))
    assert (keys(server), keys(other)) == ({"first"}, {"none"})
    other.script = lambda _: fault(401)
    with pytest.raises(InputError, match=r"only to the hosts in REFINE_API_KEY_HOSTS.*envSecrets"):
        ask(other)


def test_an_address_among_the_hosts_is_refused(server, monkeypatch):
    monkeypatch.setenv("REFINE_API_KEY_HOSTS", server.url)
    with pytest.raises(InputError, match="Write HOST or HOST:PORT"):
        key_for(Endpoint(model="m", url=server.url))


def test_a_job_for_a_cluster_is_checked_without_an_unclear_key(server, other):
    own = (f"teacher={served(server.url)}", f"judge={served(other.url)}", "resources.nodes=2")
    call("check", REFINE, *sets(*own))
    assert keys(server) == keys(other) == {"none"}


def test_a_resume_does_not_hand_the_teachers_key_to_the_judge(server, other, monkeypatch):
    def stage(order, *_):
        (Workspace.at(order.output).folder / order.stage / "result").touch()
        return {}, None

    monkeypatch.setattr("refine_core.runs.runner.launch", stage)
    teacher = f"teacher={served(server.url)}"
    run_job(load_job(REFINE, [teacher]), stage="traces")
    with pytest.raises(InputError, match="would go to several servers"):
        run_job(load_job(REFINE, [teacher, f"judge={served(other.url)}"]))
    assert other.headers == []


def test_an_audited_model_and_its_judge_do_not_share_a_key(server, other):
    audit = ["audit", "--model=m", "--endpoint", server.url, "--data=builtin:arithmetic"]
    audit += ["--max-eval=2", "--output=out", "--judge=j", "--judge-endpoint", other.url]
    assert "--judge-set api_key_env=NAME" in call(*audit, code=2).stderr
    assert server.headers == other.headers == []
    server.script = lambda _: reply(trace())
    for variable in ("null", "OTHER_KEY"):
        call(*audit, f"--judge-set=api_key_env={variable}", f"--judge-cache={variable}")
    assert (keys(server), keys(other)) == ({"first"}, {"none", "second"})


def test_an_address_from_a_stored_run_gets_no_key(server, other, monkeypatch):
    def first_try(context, question):
        models = Models(context, Verifier("math"), kept=False)
        with models.frozen([], Sampling(4)) as write:
            return write([Request(question)])[0].text

    monkeypatch.setattr("refine_core.methods.refiner.ask.answer", first_try)
    job = job_of("refiner", generator={"model": "m", "url": server.url, "api_key_env": "OTHER_KEY"})
    stages = {name: StageRecord(state="done") for name in ("critic", "audit")}
    RunRecord.new(job, {}, stages).write(Workspace.at("run"))
    call("ask", "run", "1 + 2?")
    server.script = lambda _: fault(401)
    assert "name it with --endpoint" in call("ask", "run", "1 + 2?", code=2).stderr
    call("ask", "run", "1 + 2?", "--endpoint", other.url)
    assert (keys(server), keys(other)) == ({"none"}, {"first"})


def test_a_key_does_not_follow_a_redirect_to_another_server(server, other):
    server.script = lambda _: fault(307, Location=f"{other.url}/chat/completions")
    assert ask(server)[0].text == "ok"
    assert [request["key"] for request in server.requests + other.requests] == [
        "Bearer first",
        None,
    ]


def test_nothing_of_the_openai_clients_own_variables_is_sent(server, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "theirs")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer theirs\nX-Api-Key: theirs")
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "5")
    ask(server)
    assert (len(server.headers), keys(server)) == (2, {"first"})
    assert "theirs" not in str(server.headers)
