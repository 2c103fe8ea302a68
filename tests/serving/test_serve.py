import json
import subprocess
import sys

import pytest
import urllib3
from transformers.cli.serving.server import build_server

from refine_core.config.job import Endpoint
from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError, TransientError
from refine_core.generation.endpoint import EndpointGenerator
from refine_core.generation.generator import Sampling
from refine_core.models import tiny
from refine_core.serving.engines import Server
from tests.helpers import REFINE, refine
from tests.serving.routes import open_routes

HELLO = [[{"role": "user", "content": "Hello"}]]


def ask(url, model="mine"):
    return EndpointGenerator(Endpoint(model=model, url=url, retries=0)).generate(HELLO, Sampling(3))


def test_a_client_waits_for_the_server_which_wants_its_key_and_name(tmp_path, monkeypatch):
    for part in (tiny.causal(), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    monkeypatch.setenv("REFINE_API_KEY", "secret")
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "300")
    root = f"http://127.0.0.1:{(port := reserve_port())}"
    command = [*REFINE, "serve", tmp_path, "--name=mine", f"--port={port}", "--engine=transformers"]
    with subprocess.Popen([*command, "--", "--log-level=warning"]) as server:
        try:
            assert [answer.tokens for answer in ask(f"{root}/v1")] == [3]
            with pytest.raises(InputError, match="has the model"):
                ask(f"{root}/v1", "other")
            key = {"Authorization": "Bearer secret"}
            for route, body, status in [("load_model", "{}", 404), ("v1/completions", "[", 400)]:
                assert (
                    urllib3.request("POST", f"{root}/{route}", body=body, headers=key).status
                    == status
                )
            monkeypatch.setenv("REFINE_API_KEY", "wrong")
            with pytest.raises(InputError, match="refused the key"):
                ask(f"{root}/v1")
            assert urllib3.request("GET", f"{root}/health").status == 200
            counted = urllib3.request("GET", f"{root}/metrics").data.decode()
            assert 'http_requests_total{handler="/v1/chat/completions",status="4xx"} 2.0' in counted
            routes = {route.path for route in build_server(*[None] * 6).routes}
            assert {"/load_model", "/reset", "/docs"} < routes
            assert open_routes(root, routes | {"/metrics"}) == {"/health", "/metrics"}
        finally:
            server.kill()


def test_the_wait_for_a_server_has_an_end(monkeypatch, capsys):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "0.3")
    with pytest.raises(TransientError, match="gave no answer"):
        ask(f"http://127.0.0.1:{reserve_port()}/v1")
    assert "Waiting up to" in capsys.readouterr().err


@pytest.fixture
def calls(monkeypatch):
    """What would have started vLLM."""
    calls = []
    monkeypatch.setattr("refine_core.models.names.find_spec", lambda _: sys)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("os.execve", lambda *call: calls.append(call))
    return calls


def test_vllm_gets_the_name_and_a_key_that_no_list_of_processes_shows(monkeypatch, calls):
    monkeypatch.setenv("REFINE_API_KEY", "secret")
    Server("a/b", "mine", "127.0.0.1", 1, ["--seed=1"]).run("auto")
    [(_, arguments, environment)] = calls
    assert arguments[4:5] + arguments[-2:] == ["a/b", "--served-model-name=mine", "--seed=1"]
    assert environment["VLLM_API_KEY"] == "secret"
    assert "secret" not in json.dumps(arguments)


@pytest.mark.parametrize(("ours", "expected"), [(None, "theirs"), ("ours", "ours"), ("", "")])
def test_vllms_own_key_holds_unless_ours_is_set(monkeypatch, calls, ours, expected):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    monkeypatch.delenv("REFINE_API_KEY", raising=False)
    if ours is not None:
        monkeypatch.setenv("REFINE_API_KEY", ours)
    Server("a/b", "mine", "127.0.0.1", 1).run("auto")
    [(_, _, environment)] = calls
    assert environment["VLLM_API_KEY"] == expected


def test_a_folder_that_is_no_model_is_explained(tmp_path):
    assert "has no config.json" in refine("serve", tmp_path, code=2).stderr
