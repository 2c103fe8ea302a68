"""The rollout server's client, on a stand-in. tests/vllm has the real one, which lacks NCCL."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from refine_core.config.ranks import reserve_port
from refine_core.distributed import Interrupted
from refine_core.errors import InputError, RefineError, TransientError
from refine_core.generation.generator import Sampling
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.sync import client
from tests.rollouts.policies import moved, opened

HEAD = "model.embed_tokens.weight"


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        server, route = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        server.heard.append((route, str(self.headers)))
        status = server.statuses.get(route, 200)
        if status == 200 and route == "/collective_rpc":
            files = Path(body["kwargs"]["weights_path"]).iterdir()
            server.loads.append({n: w for file in files for n, w in load_file(file).items()})
        if status == 200:
            server.label = body.get("new_version", server.label)
        choice = {"token_ids": [7], "logprobs": {"token_logprobs": [-1.0]}}
        answer = {"weight_version": server.label, "vllm_config": server.config}
        answer |= {
            "data": [{"id": "m", "root": "m", "max_model_len": 99}],
            "success": server.resets,
        }
        answer |= {"choices": [choice | {"weight_versions": [{"version": server.label}]}]}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer if status == 200 else {}).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(ModelSpec, "check_vllm", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as own, mock.patch.dict("os.environ"):
        own.label, own.resets, own.statuses, own.heard, own.loads = "default", True, {}, [], []
        model = {"logprobs_mode": "processed_logprobs", "dtype": "torch.bfloat16"}
        own.config = {"model_config": model, "weight_transfer_config": {"backend": "nccl"}}
        threading.Thread(target=own.serve_forever, args=(0.02,), daemon=True).start()
        yield own
        own.shutdown()


def on(port, scratch, **settings):
    url = f"http://127.0.0.1:{port}"
    return opened("tiny:causal", scratch, vllm_mode="server", vllm_server_base_url=url, **settings)


def sample(engine, version, prompts=([1, 2], [3])):
    with engine.synced(version):
        return engine.generator.sample(prompts, Sampling(1, 1.0))


def test_weights_go_once_for_each_version_and_leave_no_copy(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_API_KEY", "secret")
    (tmp_path / "weights/left-by-a-kill").mkdir(parents=True)
    policy, engine = on(server.server_port, tmp_path)
    assert [(each.ids, each.logprobs) for each in sample(engine, 5)] == [([7], [-1.0])] * 2
    assert sample(engine, 5, []) == []
    moved(policy.model)
    sample(engine, 6)
    old, new = server.loads
    assert new[HEAD].equal(policy.model.get_parameter(HEAD).bfloat16())
    assert not new[HEAD].equal(old[HEAD])
    assert list(tmp_path.iterdir()) == []
    assert [route for route, _ in server.heard].count("/reset_prefix_cache") == 2
    assert "secret" not in str(server.heard)


def test_a_server_that_restarted_gets_them_again_or_is_caught(server, tmp_path, capsys):
    _, engine = on(server.server_port, tmp_path)
    sample(engine, 0)
    server.label = "default"
    sample(engine, 0)
    assert len(server.loads) == 2
    assert "restarted, or another run used it" in capsys.readouterr().err
    with engine.synced(0), pytest.raises(TransientError, match="other weights than it was sent"):
        server.label = "default"
        engine.generator.sample([[1]], Sampling(1, 1.0))


@pytest.mark.parametrize(
    ("statuses", "kind", "words"),
    [
        ({"/weight_info": 404}, InputError, "VLLM_SERVER_DEV_MODE=1"),
        ({"/weight_info": 401, "/v1/models": 401}, InputError, "REFINE_API_KEY empty"),
        ({"/collective_rpc": 500}, InputError, "see .*weights under that path"),
        ({"/collective_rpc": 500, "/health": 503}, TransientError, "Check that it is up"),
    ],
)
def test_a_fault_names_its_fix(server, tmp_path, statuses, kind, words):
    server.statuses = statuses
    with pytest.raises(kind, match=words):
        sample(on(server.server_port, tmp_path)[1], 0)
    assert list(tmp_path.iterdir()) == []


def test_raw_probabilities_and_a_kept_cache_are_refused(server, tmp_path):
    server.resets = False
    with pytest.raises(TransientError, match="cache of its old weights"):
        sample(on(server.server_port, tmp_path)[1], 0)
    server.config["model_config"]["logprobs_mode"] = "raw_logprobs"
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        sample(on(server.server_port, tmp_path)[1], 0)


def test_a_server_that_is_away_is_a_passing_fault(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "0.000001")
    with pytest.raises(TransientError, match="gave no answer"):
        sample(on(reserve_port(), tmp_path)[1], 0)


def test_a_server_and_the_engine_transformers_exclude_each_other(tmp_path):
    with pytest.raises(InputError, match="vllm_mode is server, but engine is transformers"):
        on(8000, tmp_path, engine="transformers")


def test_a_stop_ends_the_rollout(server, tmp_path):
    policy, engine = on(server.server_port, tmp_path)
    policy.rank_group.request_stop()
    with pytest.raises(Interrupted):
        sample(engine, 0)


def test_on_a_gpu_trls_client_sends_what_it_announced(server, tmp_path, monkeypatch):
    def update(layout, weights):
        assert [(n, str(w.dtype)[6:], list(w.shape)) for n, w in weights] == layout
        assert HEAD in layout[0]

    monkeypatch.setattr(client, "device", lambda: torch.device("cuda", 1))
    with mock.patch("trl.generation.vllm_client.VLLMClient", autospec=True) as start:
        nccl = start.return_value
        nccl.update_named_params.side_effect = update
        _, engine = on(server.server_port, tmp_path)
        for version in (0, 1):
            sample(engine, version)
        server.label = "default"  # A server that restarted is in no group.
        sample(engine, 1)
        opens, sends = "init_communicator", "update_named_params"
        calls = [name for name, *_ in nccl.method_calls]
        assert calls == [opens, sends, sends, "close_communicator", opens, sends]
        nccl.init_communicator.assert_called_with(torch.device("cuda", 1))
        assert server.loads == []

        nccl.update_named_params.side_effect = Exception("Request failed: 500")
        with pytest.raises(RefineError, match="did not take the weights: Request failed"):
            sample(engine, 2)

        server.config["weight_transfer_config"] = None
        sample(engine, 2)
        assert len(server.loads) == 1
