"""The GPU images' pins, and all that we pass to vLLM, against the pinned release's own source."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest

from refine_core.inference.endpoint import _CONTINUE
from tests.helpers import ROOT
from tests.kube import JOB_CHART, PLATFORM_CHART, pod_templates, render

pytestmark = pytest.mark.real
LOCK = ROOT / "images/gpu-requirements.txt"


def pins(text):
    return dict(line.lower().split("==") for line in text.splitlines() if line[:1].isalpha())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, wanted = tmp_path_factory.mktemp("vllm"), f"vllm=={pins(LOCK.read_text())['vllm']}"
    download = ["download", "-q", "--no-deps", "--only-binary=:all:", "-d", folder, wanted]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        names = (name for name in wheel.namelist() if name.endswith(".py"))
        return {name.removeprefix("vllm/"): wheel.read(name).decode() for name in names}


def members(text, name):
    """A class's fields and methods."""
    [found] = (n for n in ast.parse(text).body if isinstance(n, ast.ClassDef) and n.name == name)
    fields = {n.target.id: n for n in found.body if isinstance(n, ast.AnnAssign)}
    return fields | {n.name: n for n in found.body if isinstance(n, ast.FunctionDef)}


def our_keywords(function):
    calls = ast.walk(ast.parse((ROOT / "refine_core/inference/vllm.py").read_text()))
    [call] = (c for c in calls if isinstance(c, ast.Call) and getattr(c.func, "id", "") == function)
    return {keyword.arg for keyword in call.keywords}


def test_the_pins_resolve_and_are_complete():
    command = [sys.executable, "-m", "uv", "pip", "compile", "-q", "pyproject.toml", "-c", LOCK]
    command += ["--extra=deepspeed", "--extra=serve", "--extra=trackers", "--extra=vllm"]
    command += ["--no-annotate", "--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert pins(done.stdout) == pins(LOCK.read_text())


def test_the_gpu_images_train_with_the_tested_libraries_on_torchs_own_cuda():
    gpu, tested = pins(LOCK.read_text()), pins((ROOT / "constraints.txt").read_text())
    for name in ("transformers", "trl", "peft", "accelerate", "deepspeed", "math-verify"):
        assert gpu[name] == tested[name]
    base = re.search(r"nvidia/cuda:(\d+\.\d+\.)", (ROOT / "images/gpu.Dockerfile").read_text())
    assert gpu["cuda-toolkit"].startswith(base[1])


def test_flags_and_variables(source):
    job = "method: grpo\nmodel: a\ntrust_remote_code: true\ngrpo: {vllm_mode: server}"
    pods = pod_templates(render(JOB_CHART, job=job, gpusPerNode=1))[0]["spec"]["initContainers"]
    for template in pod_templates(render(PLATFORM_CHART, models={"a": {"model": "b"}})):
        pods += [c for c in template["spec"]["containers"] if c["name"] == "server"]
    flags = {a.partition("=")[0] for c in pods for a in c["args"][c["args"].index("--") + 2 :]}
    ours = (ROOT / "refine_core/serving/engines.py").read_text()
    flags |= set(re.findall(r'f"(--[a-z-]+)=', ours)) | {"--max-model-len"}
    assert len(flags) >= 8
    [front] = (text for name, text in source.items() if "class FrontendArgs(" in text)
    known = set(re.findall(r'"(--[a-z-]+)"', source["engine/arg_utils.py"]))
    known |= {f"--{name.replace('_', '-')}" for name in members(front, "FrontendArgs")}
    assert flags - known == set()
    assert '"processed_logprobs"' in source["config/model.py"]
    assert '"nccl"' in source["config/weight_transfer.py"]
    files = [
        *ROOT.glob("refine_core/**/*.py"),
        *JOB_CHART.glob("templates/*"),
        *ROOT.glob("images/*"),
    ]
    variables = {name for path in files for name in re.findall(r"\bVLLM_\w+", path.read_text())}
    assert len(variables) >= 6
    assert [name for name in variables if f'"{name}":' not in source["envs.py"]] == []


def test_the_calls_of_the_generator(source):
    own = members(source["entrypoints/llm.py"], "LLM")["__init__"].args
    known = {a.arg for a in own.args + own.kwonlyargs} | {
        *members(source["engine/arg_utils.py"], "EngineArgs")
    }
    assert our_keywords("LLM") - known == set()
    assert (
        our_keywords("SamplingParams")
        <= members(source["sampling_params.py"], "SamplingParams").keys()
    )
    engine = members(source["v1/engine/llm_engine.py"], "LLMEngine")
    assert {"step", "has_unfinished_requests"} <= engine.keys()
    assert [a.arg for a in engine["add_request"].args.args[1:4]] == [
        "request_id",
        "prompt",
        "params",
    ]
    assert "shutdown" in members(source["v1/engine/core_client.py"], "MPClient")


def test_a_begun_reply_is_continued_by_fields_that_its_server_knows(source):
    [text] = (text for text in source.values() if "class ChatCompletionRequest(" in text)
    assert _CONTINUE.keys() <= members(text, "ChatCompletionRequest").keys()


def test_metric_names(source):
    """prometheus-client adds `_total` to a counter, and `_bucket` to a histogram."""
    board = (PLATFORM_CHART / "dashboards/serving.yaml").read_text()
    made = re.findall(r'self\._(\w+)_cls\(\s*name="(vllm:\w+)"', source["v1/metrics/loggers.py"])
    endings = {"gauge": "", "counter": "_total", "histogram": "_bucket"}
    used = set(re.findall(r"vllm:\w+", board))
    assert len(used) >= 9
    assert used - {name + endings[kind] for kind, name in made} == set()
    assert '"finished_reason"' in source["v1/metrics/loggers.py"]
    # It counts `http_requests_total`.
    assert "Instrumentator(" in source["entrypoints/serve/instrumentator/metrics.py"]
