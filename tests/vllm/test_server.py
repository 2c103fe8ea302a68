"""`refine serve` on vLLM, and all that talks to it."""

import re
from importlib.metadata import version
from types import SimpleNamespace

import pytest
import urllib3

from refine_core.config.job import Endpoint
from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError
from refine_core.generation.connect import connect
from refine_core.generation.generator import Sampling
from tests.helpers import GPU_PINS, ROOT, call, lines, pins
from tests.kube import JOB_CHART, PLATFORM_CHART, pod_templates, render
from tests.serving.routes import open_routes
from tests.vllm.tools import serving, train

pytestmark = pytest.mark.vllm
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    """With the development routes, as a rollout server has them."""
    log = tmp_path_factory.mktemp("server") / "log"
    own = {"REFINE_API_KEY": "secret", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(
        model, reserve_port(), log, '--allowed-origins=["http://localhost"]', **own
    ) as root:
        yield SimpleNamespace(root=root, log=log)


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


def test_a_server_with_a_key_is_no_rollout_server(served, model, key, tmp_path):
    with pytest.raises(InputError, match="asks for a key"):
        train("grpo", tmp_path, model, vllm_mode="server", vllm_server_base_url=served.root)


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
