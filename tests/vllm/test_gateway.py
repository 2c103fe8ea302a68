"""`refine serve --abstain` on vLLM."""

import re
from multiprocessing.pool import ThreadPool

import openai
import psutil
import pytest

from eval.gpu_check.models import TINY
from refine_core.errors import InputError
from refine_core.serving.gateway.on_vllm import _ALLOWED, parse_arguments
from tests.audit.certified import STRANGE, SURE, UNSURE, run_colours
from tests.kube import PLATFORM_CHART, pod_templates, render, until
from tests.serving.gateway import abstaining, check_decides_as_the_audit_did

pytestmark = pytest.mark.vllm
SMALL = ("--engine=vllm", "--", "--max-model-len=256", "--gpu-memory-utilization=0.2")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Audited with transformers, so that the two engines are compared too."""
    folder = tmp_path_factory.mktemp("colours")
    model = TINY.causal.save(folder / "model")
    return run_colours(folder, f"model={model}", "engine=transformers", "sft.max_steps=200")


@pytest.fixture(scope="module")
def served(run, tmp_path_factory):
    """SIGTERM ends it well, and all that it started."""
    log = tmp_path_factory.mktemp("gateway") / "log"
    with abstaining(run, log, *SMALL) as served:
        yield served
        started = below(served)
        served.process.terminate()
        assert served.process.wait() == 0
    until(lambda: have_ended(started))
    assert not re.search("(?s)boxed|secret|Serving mine.*Traceback", log.read_text())


def below(served):
    return psutil.Process(served.process.pid).children(recursive=True)


def engines(served):
    return [
        each for each in below(served) if re.search("EngineCore|spawn_main", str(each.cmdline()))
    ]


def have_ended(processes):
    _, left = psutil.wait_procs(processes, timeout=0)
    return all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_it_decides_as_the_audit_did(served, run):
    check_decides_as_the_audit_did(served, run)


def test_a_stream_ends_in_each_decision(served):
    ends = [[*served.ask(x, stream=True)][-1].choices[0] for x in (SURE, UNSURE, STRANGE)]
    assert [end.refine["reason"] for end in ends] == [None, "low_confidence", "unfamiliar_question"]


def test_a_prompt_whose_answer_the_engine_would_cut_short_is_refused(served):
    with pytest.raises(openai.BadRequestError, match="the limit is 224"):
        served.ask("a" * 220)


def test_the_serving_dashboard_keeps_its_metrics(served):
    served.ask(SURE)
    board = (PLATFORM_CHART / "dashboards/serving.yaml").read_text()
    used = set(re.findall(r"(vllm:\w+|http_\w+)\{", board))
    shown = served.request("/metrics").data.decode()
    assert len(used) >= 10
    assert used - set(re.findall(r"^([\w:]+)\{", shown, re.MULTILINE)) == set()
    assert served.metric("vllm:generation_tokens_total") > 0


def test_only_the_gateway_listens(served):
    own = psutil.Process(served.process.pid).net_connections()
    ports = {each.laddr.port for each in own if each.status == psutil.CONN_LISTEN}
    assert ports == {int(served.root.rpartition(":")[2])}


def test_health_fails_when_the_engine_dies(run, tmp_path):
    with abstaining(run, tmp_path / "log", *SMALL) as served, ThreadPool(1) as threads:
        [engine] = engines(served)
        engine.suspend()
        with pytest.raises(openai.APITimeoutError):
            served.ask(SURE, timeout=1)
        until(lambda: served.metric("refine_gateway_open_choices") == 0)
        waiting = threads.apply_async(served.ask, [SURE])
        until(lambda: served.metric("refine_gateway_open_choices") == 1)
        engine.kill()
        until(lambda: served.health() == 503)
        with pytest.raises(openai.InternalServerError):
            waiting.get(60)


@pytest.mark.parametrize("is_loaded", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_kill_leaves_no_process(run, tmp_path, is_loaded):
    with abstaining(run, tmp_path / "log", *SMALL, wait=is_loaded) as served:
        until(lambda: engines(served) and "sh" in [each.name() for each in below(served)], 900)
        started = below(served)
    until(lambda: have_ended(started))


@pytest.mark.parametrize(
    "argument",
    [
        "--dtype=bfloat16",
        "--quantization=fp8",
        "--kv-cache-dtype=fp8",
        "--logprobs-mode=processed_logprobs",
        "--model=other",
        "--enable-log-requests",
        '--override-generation-config={"temperature": 1}',
    ],
)
def test_an_argument_that_would_change_the_answers_is_refused(argument):
    with pytest.raises(InputError, match=f"Leave out {argument.partition('=')[0]}"):
        parse_arguments([argument], "float32")


def test_it_takes_the_charts_arguments_and_knows_all_that_are_allowed():
    models = {"a": {"model": "s3://b/c", "abstain": True, "gpus": 2, "args": ["--dtype=float32"]}}
    pods = pod_templates(render(PLATFORM_CHART, models=models))
    [words] = (
        c["args"] for pod in pods for c in pod["spec"]["containers"] if c["name"] == "server"
    )
    given = parse_arguments(words[words.index("--") + 2 :], "float32")
    assert given.tensor_parallel_size == 2
    assert _ALLOWED - vars(given).keys() == set()
