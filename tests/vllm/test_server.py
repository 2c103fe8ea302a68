"""`refine serve` on vLLM, and all that talks to it."""

import os
import re
import signal
import subprocess
from importlib.metadata import version
from types import SimpleNamespace

import openai
import pytest
import urllib3

from refine_core.config.job import Endpoint
from refine_core.config.ranks import free_port
from refine_core.errors import InputError, TransientError
from refine_core.generation.connect import connect
from refine_core.generation.generator import Sampling
from tests.helpers import GPU_PINS, REFINE, ROOT, call, lines, pins
from tests.kube import JOB_CHART, PLATFORM_CHART, pod_templates, render, until
from tests.serving.routes import open_routes
from tests.vllm.tools import gaps, rewards, train

pytestmark = pytest.mark.vllm
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """With the development routes, as a rollout server has them."""
    log, port = tmp_path_factory.mktemp("server") / "log", free_port()
    command = [*REFINE, "serve", model, "--name=mine", f"--port={port}", "--", "--dtype=float32"]
    command += ["--max-model-len=1024", "--logprobs-mode=processed_logprobs"]
    command += ['--allowed-origins=["http://localhost"]', "--gpu-memory-utilization=0.2"]
    command += ['--weight-transfer-config={"backend": "nccl"}']
    own = {"REFINE_API_KEY": "secret", "VLLM_SERVER_DEV_MODE": "1", "VLLM_LOGGING_LEVEL": "INFO"}
    with (
        log.open("wb") as file,
        subprocess.Popen(
            command, env=os.environ | own, stdout=file, stderr=file, start_new_session=True
        ) as server,
    ):
        try:
            until(lambda: "startup complete" in log.read_text() or server.poll() is not None, 600)
            assert server.poll() is None, log.read_text()
            yield SimpleNamespace(root=f"http://127.0.0.1:{port}", log=log)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("REFINE_API_KEY", "secret")


def test_every_route_but_two_needs_the_key(served):
    log = served.log.read_text()
    routes = set(re.findall(r"Route: (\S+),", log))
    routes |= {*urllib3.request("GET", f"{served.root}/openapi.json", headers=KEY).json()["paths"]}
    assert {"/invocations", "/tokenize", "/collective_rpc", "/docs", "/v1/models"} < routes
    near = {"/", "/health/", "/healthy", "/metrics/x", "/health/%2E%2E/tokenize", "//tokenize"}
    print(f"{len(routes)} routes")
    assert open_routes(served.root, routes | near) == {"/health", "/metrics"}
    for route in ("/health", "/metrics"):
        assert urllib3.request("GET", served.root + route).status == 200
    body = {"model": "mine", "prompt": "Hello", "max_tokens": 1}
    for route in ("/invocations", "/tokenize"):
        assert urllib3.request("POST", served.root + route, json=body, headers=KEY).status == 200
    assert "secret" not in log
    assert "Traceback" not in log


def test_a_browsers_preflight_is_answered_and_reaches_no_route(served):
    headers = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}
    answer = urllib3.request("OPTIONS", f"{served.root}/tokenize", headers=headers)
    assert (answer.status, answer.data) == (200, b"OK")
    assert urllib3.request("POST", f"{served.root}/tokenize", headers=headers).status == 401


@pytest.mark.parametrize("choice", ["--grpc", "VLLM_USE_RUST_FRONTEND"])
def test_a_front_end_that_takes_no_middleware_is_refused_with_a_key(monkeypatch, capsys, choice):
    from refine_core.serving import vllm_server

    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", str(int(choice != "--grpc")))
    monkeypatch.setattr("sys.argv", ["", "a/b", *[choice] * (choice == "--grpc")])
    with pytest.raises(SystemExit, match="2"):
        vllm_server.main()
    assert f"With {choice}, not every route" in capsys.readouterr().err


def whole(text):
    """A random model may end within a character, which the server holds back."""
    return text.rstrip("\N{REPLACEMENT CHARACTER}")


def test_an_audit_through_the_server_matches_one_of_the_model_itself(
    served, model, key, tmp_path, monkeypatch
):
    monkeypatch.setattr("refine_core.models.loading.ModelSpec.bf16", False)
    same = ["--data", "builtin:arithmetic", "--max-eval", 4, "--max-tokens", 8, "--temperature", 0]
    remote = ["--model", "mine", "--endpoint", f"{served.root}/v1"]
    local = ["--model", model, "--engine", "transformers"]
    call("audit", *same, *remote, "--output", tmp_path / "served")
    call("audit", *same, *local, "--output", tmp_path / "local")
    there, here = (
        [(whole(row["response"]), row["tokens"]) for row in lines(tmp_path / x / "responses.jsonl")]
        for x in ("served", "local")
    )
    assert there == here
    assert len(set(there)) > 1


def test_a_begun_reply_is_continued(served, model, key):
    begun = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One, two"}]
    with (
        connect(Endpoint(model="mine", url=f"{served.root}/v1")) as remote,
        connect(Endpoint(model=model), engine="transformers", precision="fp32") as local,
    ):
        greedy = Sampling(8, temperature=0)
        [there] = (whole(each.text) for each in remote.generate([begun], greedy))
        here, anew = (whole(each.text) for each in local.generate([begun, begun[:1]], greedy))
    assert there == here != anew


def test_the_dashboard_asks_for_metrics_that_it_has(served):
    assert urllib3.request("GET", f"{served.root}/v1/models", headers=KEY).status == 200
    shown = urllib3.request("GET", f"{served.root}/metrics").data.decode()
    board = (PLATFORM_CHART / "dashboards/serving.yaml").read_text()
    used = set(re.findall(r"(vllm:\w+|http_\w+)\{", board))
    assert len(used) >= 10
    assert used - set(re.findall(r"^([\w:]+)\{", shown, re.MULTILINE)) == set()
    assert "finished_reason=" in shown


@pytest.fixture
def rollout_server(served, key, monkeypatch):
    """A real one has no key. This one has, so each of the two clients is handed it."""
    start = openai.OpenAI

    def keyed(api_key, default_headers, **settings):
        assert "secret" not in str([api_key, default_headers])
        return start(api_key="secret", **settings)

    monkeypatch.setattr("requests.sessions.default_headers", lambda: dict(KEY))
    monkeypatch.setattr(openai, "OpenAI", keyed)
    return {"vllm_mode": "server", "vllm_server_base_url": served.root}


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_server_draws_what_a_colocated_engine_does(
    rollout_server, model, tmp_path, monkeypatch, method
):
    """For the first step only: weights reach a server over NCCL, which needs two GPUs."""
    for sending in ("init_communicator", "update_named_params"):
        monkeypatch.setattr(f"trl.generation.vllm_client.VLLMClient.{sending}", lambda *_, **__: 0)
    settings = {"reward": "mean_id", "max_steps": 1, "temperature": 0.7}
    served = train(method, tmp_path / "served", model, **settings, **rollout_server)
    assert rewards(served) == rewards(train(method, tmp_path / "own", model, **settings))
    assert max(gaps(served)) < 1e-3


def test_a_rollout_server_is_refused_without_a_gpu(rollout_server, model, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(InputError, match="only from a GPU"):
        train("grpo", tmp_path, model, **rollout_server)


def test_a_rollout_server_that_is_away_is_a_passing_fault(model, tmp_path, monkeypatch):
    monkeypatch.setenv("REFINE_SERVER_WAIT_SECONDS", "0.000001")
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(TransientError, match=f"vLLM server at {url} gave no answer"):
        train("grpo", tmp_path, model, vllm_mode="server", vllm_server_base_url=url)


def test_it_takes_the_charts_flags_and_knows_our_variables():
    from vllm import envs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    assert version("vllm") == pins(GPU_PINS.read_text())["vllm"]
    job = "method: grpo\nmodel: a\ntrust_remote_code: true\ngrpo: {vllm_mode: server}"
    servers = pod_templates(render(JOB_CHART, job=job, gpusPerNode=1))[0]["spec"]["initContainers"]
    for template in pod_templates(render(PLATFORM_CHART, models={"a": {"model": "b"}})):
        servers += [c for c in template["spec"]["containers"] if c["name"] == "server"]
    parser = make_arg_parser(FlexibleArgumentParser())
    rollouts, judge = (parser.parse_args(c["args"][c["args"].index("--") + 1 :]) for c in servers)
    assert rollouts.logprobs_mode == "processed_logprobs"
    assert rollouts.weight_transfer_config.backend == "nccl"
    assert (judge.model_tag, judge.tensor_parallel_size) == ("b", 1)

    files = [*ROOT.glob("refine_core/**/*.py"), *JOB_CHART.glob("templates/*")]
    files += ROOT.glob("images/*")
    variables = {name for path in files for name in re.findall(r"\bVLLM_\w+", path.read_text())}
    assert len(variables) >= 6
    assert variables - envs.environment_variables.keys() == set()
