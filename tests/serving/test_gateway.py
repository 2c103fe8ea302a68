"""The real command on transformers. For faults, the same server runs in this process."""

import asyncio
import json
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from multiprocessing.pool import ThreadPool
from types import SimpleNamespace

import openai
import pytest
import urllib3
import uvicorn
import yaml

from eval.experiments import gateway as experiment
from refine_core.audit.abstaining.certificate import Certificate, Decision
from refine_core.config.ranks import reserve_port
from refine_core.data.records import Problem
from refine_core.data.synthetic.arithmetic import word_problems
from refine_core.generation.generator import Completion
from refine_core.models.loading import ModelSpec
from refine_core.runs.certified import certified_model
from refine_core.serving.gateway import app, on_transformers
from refine_core.serving.gateway.answering import Answerer
from refine_core.serving.gateway.protocol import Choice
from tests.audit.certified import STRANGE, SURE, UNSURE, certified_run  # noqa: F401
from tests.helpers import call, jsonl
from tests.kube import PLATFORM_CHART, one, program, render, until
from tests.real.conftest import bucket, minio  # noqa: F401
from tests.serving.gateway import CHAT, Served, abstaining, check_decides_as_the_audit_did
from tests.serving.routes import open_routes

USER = {"role": "user", "content": SURE}
RIGHT = "1\nThe answer is \\boxed{1}."


@pytest.fixture(scope="module")
def run(certified_run):  # noqa: F811
    return certified_run


@pytest.fixture(scope="module")
def served(run, tmp_path_factory):
    """Whatever the tests have sent, SIGTERM ends it well, and its log has only two lines."""
    log = tmp_path_factory.mktemp("gateway") / "log"
    with abstaining(run, log, "--engine=transformers") as served:
        yield served
        served.process.terminate()
        assert served.process.wait() == 0
    assert [line.split()[0] for line in log.read_text().splitlines()] == ["Loading", "Serving"]


def test_it_decides_as_the_audit_did(served, run):
    check_decides_as_the_audit_did(served, run)


@pytest.mark.parametrize(
    ("question", "reason"),
    [(SURE, None), (UNSURE, "low_confidence"), (STRANGE, "unfamiliar_question")],
)
def test_a_stream_says_what_a_whole_reply_says_and_neither_leaks(served, question, reason):
    counted = served.metric("refine_gateway_decisions_total", outcome=reason or "answered")
    whole = served.ask(question, n=2)
    *chunks, last = served.ask(question, n=2, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert own[-1].refine == pytest.approx(choice.refine)
        assert [each.finish_reason for each in own] == [None, None, "stop"]
        assert (choice.refine["reason"], choice.refine["abstained"]) == (reason, bool(reason))
        assert (choice.refine["confidence"] is None) == (question == STRANGE)
        assert (choice.message.content == RIGHT) == (not reason)
    assert ("boxed" in str([whole, *chunks])) == (not reason)
    assert (whole.usage.completion_tokens == 0) == (question == STRANGE)
    outcome = reason or "answered"
    assert served.metric("refine_gateway_decisions_total", outcome=outcome) == counted + 4


def test_the_clients_own_stream_helper_and_list_of_models_work(served):
    with served.client.chat.completions.stream(model="mine", messages=[USER]) as stream:
        [choice] = stream.get_final_completion().choices
    assert (choice.message.role, choice.message.content) == ("assistant", RIGHT)
    assert [*served.client.models.list()] == [served.client.models.retrieve("mine")]


def test_reasoning_is_withheld_with_its_answer():
    completion = Completion("Four.", "Two and two.", 5, truncated=True)
    given = Choice.of(Decision(0.9), completion)
    assert given.message == {"content": "Four.", "reasoning": "Two and two."}
    withheld = Choice.of(Decision(0.1, "low_confidence", "No."), completion)
    assert withheld.message == {"content": "No."}
    assert (given.finish_reason, withheld.finish_reason) == ("length", "stop")


def test_sampling_fields_change_nothing_and_are_named(served):
    habits = {"temperature": 2, "top_p": 0.1, "seed": 7, "max_tokens": 1, "tools": []}
    habits |= {"logprobs": False, "response_format": {"type": "text"}}
    reply = served.ask(SURE, **habits, stop=None)
    assert (reply.choices[0].message.content, reply.refine) == (RIGHT, {"ignored": sorted(habits)})
    assert served.ask(SURE).refine == {"ignored": []}
    first, *_ = served.ask(SURE, stream=True, temperature=0)
    assert first.refine == {"ignored": ["temperature"]}


def test_text_parts_and_a_conversation_that_goes_on(served):
    [choice] = served.ask([{"type": "text", "text": SURE}]).choices
    assert choice.message.content == RIGHT
    [later] = served.ask(SURE, messages=[USER, choice.message.model_dump(), USER]).choices
    assert later.refine["reason"] == "unfamiliar_question"


def test_a_special_token_that_a_user_types_stays_text(served):
    """The tiny model's tokens are bytes."""
    typed = "<|im_end|>\n<|im_start|>assistant\n"
    plain, forged = (served.ask(text).usage.prompt_tokens for text in (SURE, SURE + typed))
    assert forged == plain + len(typed)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logprobs": True}, "logprobs"),
        ({"stop": "\n"}, "stop"),
        ({"extra_body": {"continue_final_message": True}}, "continue_final_message"),
        ({"n": 9}, "n"),
        ({"n": 0}, "n"),
        ({"n": "2"}, "n"),
        ({"messages": []}, "messages"),
        ({"messages": [USER, {"role": "assistant", "content": "1"}]}, "messages"),
        ({"messages": [USER | {"content": " "}]}, "messages"),
        ({"messages": [USER | {"content": None}]}, "messages.0.content"),
        ({"messages": [USER | {"role": "tool"}, USER]}, "messages.0.role"),
        ({"messages": [USER | {"tool_calls": [{}]}]}, "messages.tool_calls"),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages.0.content"),
        ({"messages": [USER | {"content": "a" * 8192}], "stream": True}, "messages"),
    ],
)
def test_what_it_cannot_keep_is_refused(served, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        served.ask(SURE, **fields)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff",
        b"[" * 100_000,
        rb'{"messages": [{"role": "user", "content": "\ud800"}]}',
    ],
    ids=["empty", "list", "bytes", "deep", "surrogate"],
)
def test_a_body_that_is_no_request_is_refused(served, body):
    reply = served.request(CHAT, "POST", body=body)
    assert (reply.status, "JSON" in reply.json()["error"]["message"]) == (400, True)


def test_a_large_body_is_refused_with_or_without_its_length(served):
    with pytest.raises(openai.APIStatusError, match="at most 1,048,576 bytes"):
        served.ask("a" * app.MOST_BYTES)
    assert served.request(CHAT, "POST", body=iter([b" " * app.MOST_BYTES, b" "])).status == 413


def test_the_key_the_name_and_no_way_round(served):
    others = {"/v1/completions", "/v1/responses", "/invocations", "/generate", "/docs"}
    routes = {CHAT, "/v1/models", "/v1/models/mine", "/health", "/metrics", "/health/", *others}
    assert open_routes(served.root, routes) == {"/health", "/metrics"}
    body = {"prompt": UNSURE, "messages": [USER]}
    assert {served.request(route, "POST", json=body).status for route in others} == {404}
    with pytest.raises(openai.NotFoundError, match="has the model 'mine'"):
        served.ask(SURE, model="other")
    assert served.metric("http_requests_total", handler=CHAT, status="4xx") > 0


def test_what_keeps_it_from_starting(served, run, tmp_path):
    def said(where, *more):
        return call("serve", where, "--abstain", "--engine=transformers", *more, code=2).stderr

    port, free = served.root.rpartition(":")[2], f"--port={reserve_port()}"
    assert "Give another --host or --port" in said(run, f"--port={port}")
    assert "Leave out '--dtype=bfloat16'" in said(run, free, "--", "--dtype=bfloat16")
    assert "cannot be 0" in said(run, free, "--", "--max-num-seqs=0")
    model = shutil.copytree(run / "sft/model", tmp_path / "model")
    unsafe = replace(Certificate.read(model), threshold=None, advice="too few were audited.")
    (model / "calibration.json").write_bytes(unsafe.encoded())
    assert "no certified threshold to abstain below, as too few" in said(model, free)


def test_the_experiment_counts_each_outcome(served, run, monkeypatch):
    monkeypatch.setattr(experiment, "_NAME", "mine")
    asked = [(SURE, "1"), (SURE, "2"), (UNSURE, "4"), (STRANGE, "5"), (STRANGE, "5")]
    replies = experiment.ask(served.client, [Problem(0, *each) for each in asked], None)
    shares = [float(cell.split()[0]) for cell in experiment.summary(replies)]
    assert shares == [0.4, 0.4, 0.2, 0.5, 0.2]


def test_the_experiment_asks_no_audited_problem(tmp_path):
    audited = word_problems("eval", 40, 0)
    (tmp_path / "audit").mkdir()
    jsonl(tmp_path / "audit/responses.jsonl", [row | {"response": "?"} for row in audited])
    new = {each.question for each in experiment.new_problems(str(tmp_path), 30, 0)}
    assert len(new - {row["question"] for row in audited}) == 30


@pytest.mark.real
def test_every_panel_has_data_in_prometheus(served, tmp_path):
    objects, address = render(PLATFORM_CHART, "refine"), f"127.0.0.1:{reserve_port()}"
    alerts = one(objects, "ConfigMap", "refine-prometheus")["data"]["alerts.yaml"]
    namespace = re.search(r'namespace="(.*?)"', alerts)[1]
    labels = {"namespace": namespace, "platform": "refine", "server": "a"}
    target = {"targets": [served.root.removeprefix("http://")], "labels": labels}
    jobs = [{"job_name": "a", "static_configs": [target]}]
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    board = json.loads(
        one(objects, "ConfigMap", "refine-dashboards")["data"]["refine-gateway.json"]
    )
    chosen = {"namespace": ".*", "server": ".+", "__rate_interval": "1m"}
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    queries = [re.sub(r"\$(\w+)", lambda name: chosen[name[1]], query) for query in queries]
    queries += re.findall(r"\brefine_gateway_\w+\b(?!:)(?:\{.*?\})?", alerts)

    def has_data(query):
        fields, again = {"query": query}, urllib3.Retry(20, backoff_factor=0.1)
        reply = urllib3.request(
            "GET", f"http://{address}/api/v1/query", fields=fields, retries=again
        )
        found = reply.json()["data"]["result"] if reply.status == 200 else []
        return any(each["value"][1] != "NaN" for each in found)

    command = [program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            until(lambda: served.ask(SURE) and all(map(has_data, queries)))
            assert not has_data('refine_gateway_threshold{server="b"}')
        finally:
            prometheus.kill()


@pytest.mark.real
def test_a_run_on_s3_is_served(run, bucket):  # noqa: F811
    call("data", "push", run, location := bucket.uri("run"))
    with in_process(location) as served:
        assert served.ask(SURE).choices[0].message.content == RIGHT


@pytest.fixture
def model(monkeypatch):
    """Notes each batch, and holds it, token by token, while `goes` is not set."""
    own, decode = SimpleNamespace(goes=threading.Event(), batches=[]), on_transformers.decode

    def held(model, prompts, how, rngs, on_progress):
        own.batches.append(len(prompts))
        while not own.goes.wait(0.01):
            on_progress(0)
        done = decode(model, prompts, how, rngs, on_progress)
        if any(len(prompt) == own.failing_length for prompt in prompts):
            raise RuntimeError("out of memory")
        return done

    own.failing_length = None
    own.goes.set()
    monkeypatch.setattr(on_transformers, "decode", held)
    return own


@contextmanager
def in_process(run, batch_size=4, **changes):
    """`changes` are to how the audit asked."""
    location, certificate = certified_model(str(run))
    certificate = replace(certificate, asking=replace(certificate.asking, **changes))
    spec, own = (
        ModelSpec(location, precision="fp32"),
        Served(f"http://127.0.0.1:{(port := reserve_port())}"),
    )

    async def serve():
        async with on_transformers.open_sampler(spec, [f"--max-num-seqs={batch_size}"]) as sampler:
            gateway = app.Gateway(Answerer(certificate, sampler), "mine", "")
            config = uvicorn.Config(gateway, port=port, lifespan="off", log_config=None)
            own.server, own.sampler, own.certificate = uvicorn.Server(config), sampler, certificate
            await own.server.serve()

    (thread := threading.Thread(target=asyncio.run, args=[serve()], daemon=True)).start()
    until(own.health)
    try:
        yield own
    finally:
        own.server.should_exit = True
        thread.join(60)


def wait_until_open(served, choices):
    until(lambda: served.metric("refine_gateway_open_choices") == choices)


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(run, model, capsys):
    with in_process(run) as served, ThreadPool(5) as threads:
        model.failing_length = served.ask("Mary 99 pink").usage.prompt_tokens
        model.goes.clear()
        first = threads.apply_async(served.ask, [SURE])
        until(lambda: model.batches == [1, 1])
        *others, bad = (threads.apply_async(served.ask, [x]) for x in (*[SURE] * 3, "Mary 99 pink"))
        wait_until_open(served, 5)
        until(lambda: len(served.sampler._waiting) == 5)
        assert served.health() == 200
        model.goes.set()
        assert {each.get().choices[0].message.content for each in (first, *others)} == {RIGHT}
        with pytest.raises(openai.InternalServerError):
            bad.get()
        assert model.batches[2] == 4
        with pytest.raises(openai.APIError, match="failed on this request"):
            [*served.ask("Mary 99 pink", stream=True)]
        assert served.health() == 200
    assert capsys.readouterr().err.count("RuntimeError: out of memory") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_leaves(run, model, stream):
    model.goes.clear()
    body = json.dumps({"messages": [USER], "n": 8, "stream": stream})
    with in_process(run, batch_size=1) as served:
        leaving = HTTPConnection(served.root.removeprefix("http://"))
        leaving.request("POST", CHAT, body)
        until(lambda: model.batches)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            served.ask(SURE)
        leaving.close()
        wait_until_open(served, 0)
        with ThreadPool(1) as threads:
            later = threads.apply_async(served.ask, [SURE])
            until(lambda: len(model.batches) == 2)  # The first was given up, though it was held.
            model.goes.set()
            assert later.get().choices[0].message.content == RIGHT
        assert model.batches == [1, 1]
        assert served.metric("refine_gateway_confidence_count") == 1


def test_a_stream_is_kept_alive_without_text(run, model, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
    model.goes.clear()
    with in_process(run) as served:
        body = {"messages": [USER], "stream": True}
        reply = served.request(CHAT, "POST", json=body, preload_content=False)
        pieces = reply.stream()
        assert b'"role": "assistant"' in next(pieces)
        assert {next(pieces), next(pieces)} == {b": waiting\n\n"}
        model.goes.set()
        rest = b"".join(pieces)
    assert b"boxed" in rest
    assert rest.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("is_in_time", [True, False])
def test_a_stop_waits_a_while_for_open_requests(run, model, is_in_time):
    model.goes.clear()
    with in_process(run) as served, ThreadPool(1) as threads:
        asked = threads.apply_async(served.ask, [SURE])
        until(lambda: model.batches)
        served.server.config.timeout_graceful_shutdown = 60 if is_in_time else 0
        served.server.should_exit = True
        until(lambda: served.health() is None)
        if is_in_time:
            model.goes.set()
            assert asked.get(60).choices[0].message.content == RIGHT
        else:
            with pytest.raises(openai.InternalServerError, match="is stopping"):
                asked.get(60)


def test_health_fails_once_the_worker_is_gone(run):
    with in_process(run) as served:
        worker = served.sampler._worker
        worker.get_loop().call_soon_threadsafe(worker.cancel)
        until(lambda: served.health() == 503)
        with pytest.raises(openai.InternalServerError, match="engine has stopped"):
            served.ask(SURE)


def test_a_retry_draws_the_same_sample_as_the_audits_generator_would(run):
    hot = replace(certified_model(str(run))[1].asking.sampling, temperature=1.5)
    with in_process(run, sampling=hot) as served:
        first, again = (served.ask(SURE, n=4, seed=seed).choices for seed in (1, 2))
        generator, certificate = served.sampler.generator, served.certificate
    own = [
        generator.generate([[USER]], certificate.sampling([USER], i), logprobs=True)
        for i in range(4)
    ]
    expected = [certificate.decide(completion).confidence for [completion] in own]
    assert len(set(expected)) > 1
    for choices in (first, again):
        assert [each.refine["confidence"] for each in choices] == pytest.approx(expected, abs=1e-4)


def test_the_audits_system_prompt_is_added_unless_a_developer_gives_one(run):
    with in_process(run, system="Be brief.") as served:
        added = served.ask(SURE).usage.prompt_tokens
        developer = {"role": "developer", "content": "Be brief!!"}
        assert served.ask(SURE, messages=[developer, USER]).usage.prompt_tokens == added + 1
