import threading

import pytest

from refine_core import InputError, TransientError
from refine_core.config.job import Endpoint
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Completion, Sampling
from refine_core.storage.journal import Journal
from refine_core.storage.store import FolderStore
from tests.scripted_server import fault, reply


def ask(server, count=1, thinking=None, **settings):
    prompts = [[{"role": "user", "content": str(i)}] for i in range(count)]
    generator = EndpointGenerator(Endpoint(model="m", url=server.url, **settings))
    return generator.generate(prompts, Sampling(9, thinking=thinking))


def test_concurrency_is_bounded_and_order_is_kept(server):
    three_together = threading.Barrier(3, timeout=30)

    def script(request):
        three_together.wait()
        return reply(request["messages"][0]["content"])

    server.script = script
    assert [c.text for c in ask(server, 12, concurrency=3)] == [str(i) for i in range(12)]
    assert server.most_at_once == 3
    assert len({request["seed"] for request in server.requests}) == 12


def test_a_retry_waits_as_long_as_the_server_asks(server):
    answers = iter([fault(429, Retry_After="2"), fault(503), reply("ok")])
    server.script = lambda _: next(answers)
    assert ask(server)[0].text == "ok"
    assert server.requests[1]["time"] - server.requests[0]["time"] >= 2


def test_a_server_that_is_loading_is_waited_for(server, monkeypatch, capsys):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "60")
    server.get_faults = [fault(503), fault(502), fault(401)]
    assert (ask(server)[0].text, server.get_faults) == ("ok", [])
    assert capsys.readouterr().err == f"Waiting up to 1 min 00 s for {server.url} to answer.\n"
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "0.1")
    server.get_faults = [fault(503, "loading")] * 9
    with pytest.raises(TransientError, match=r"gave no answer.*loading"):
        ask(server)


def test_a_silent_server_times_out_as_a_passing_fault(server):
    over = threading.Event()
    server.script = lambda _: over.wait(30) and reply("late")
    with pytest.raises(TransientError, match="timed out"):
        ask(server, timeout=0.3, retries=1)
    over.set()
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (fault(401), "Set REFINE_API_KEY"),
        (fault(404, "no such model for sk-secret"), r"no such model for \*\*\*"),
        ((200, {}, {"hello": 1}), "did not answer with a chat completion"),
    ],
)
def test_a_refusal_is_bad_input_and_is_not_retried(server, monkeypatch, answer, message):
    monkeypatch.setenv("REFINE_API_KEY", "sk-secret")
    server.script = lambda _: answer
    with pytest.raises(InputError, match=message):
        ask(server)
    assert [request["key"] for request in server.requests] == ["Bearer sk-secret"]


@pytest.mark.parametrize(
    "answer",
    [reply("4", reasoning="hm"), reply("4", reasoning_content="hm"), reply("<think>hm</think>4")],
)
def test_reasoning_comes_back_in_its_own_field(server, answer):
    server.script = lambda _: answer
    assert ask(server) == [Completion("4", "hm", tokens=7)]


def test_a_reply_cut_off_while_thinking(server):
    server.script = lambda _: reply(None, "length", reasoning="hm")
    assert ask(server) == [Completion("", "hm", 7, truncated=True)]


def test_only_what_was_asked_for_is_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-server")
    ask(server, thinking=False)
    ask(server, thinking=False, thinking_switch=False)
    first, second = server.requests
    assert first["chat_template_kwargs"] == {"enable_thinking": False}
    assert not {"chat_template_kwargs", "temperature", "top_p"} & second.keys()
    assert "another" not in first["key"]


def test_a_resume_keeps_some_refusals_but_not_a_server_that_refused_all(server, tmp_path):
    journal = Journal(FolderStore(tmp_path), "j")
    generator = EndpointGenerator(Endpoint(model="m", url=server.url), journal=journal)
    prompts = [[{"role": "user", "content": text}] for text in "ab"]

    def refusals(refused):
        server.script = lambda r: (
            fault(400) if r["messages"][0]["content"] in refused else reply("x")
        )
        found = generator.generate(prompts, Sampling(5, skip_refused=True))
        return [bool(completion.refusal) for completion in found]

    assert [refusals("ab"), refusals("a"), refusals("")] == [[1, 1], [1, 0], [1, 0]]
    assert len(server.requests) == 4
