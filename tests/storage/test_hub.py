"""An outage of the hub is a passing fault, and a wrong name is not."""

import os
import subprocess
import time
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from transformers.utils import hub as transformers_hub

from refine_core import InputError, TransientError
from refine_core.config.job import Source
from refine_core.data.locations import rows_at
from refine_core.generation.loading import load_chat
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.names import CHATML
from refine_core.serving.engines import Server
from refine_core.storage.hub import download_model
from tests.helpers import REFINE, ROOT
from tests.scripted_hub import DATA, MODEL, ScriptedHub

END = 7
"""An end token that only the model's generation config names."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("model"), tiny.causal()
    made.generation_config.eos_token_id = END
    made.save_pretrained(folder, max_shard_size=made.get_memory_footprint() // 2)
    tiny.tokenizer(CHATML).save_pretrained(folder)
    assert (folder / "model.safetensors.index.json").exists()
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """The libraries read HF_ENDPOINT as they are imported, so this sets what they made of it."""
    with ScriptedHub(model) as running:
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        own = {"ENDPOINT": running.url, "HUGGINGFACE_CO_URL_TEMPLATE": files}
        own |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        for name, value in own.items():
            monkeypatch.setattr(constants, name, value)
        for api in (huggingface_hub.hf_api.api, transformers_hub.hf_api()):
            monkeypatch.setattr(api, "endpoint", running.url)
        own = {"HF_ENDPOINT": running.url, "HF_DATASETS_CACHE": tmp_path / "rows"}
        own |= {"HF_HUB_OFFLINE": False, "HF_UPDATE_DOWNLOAD_COUNTS": False}
        for name, value in (own | {"USE_PARQUET_EXPORT": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        hurried = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        for module in (_http, file_download):  # Their own retries pause for 23 s in all.
            monkeypatch.setattr(module, "time", hurried)
        monkeypatch.delenv("REFINE_STORE_RETRY_SECONDS", raising=False)
        download_model.cache_clear()
        yield running


def load(name=MODEL):
    download_model.cache_clear()  # As in a new process.
    return load_model(spec := ModelSpec(name), load_chat(spec))


def read(name=DATA):
    return [*rows_at(Source(path=f"hf://{name}"), "train", 0, None)]


def failing(fault, *words):
    return lambda request: fault if all(word in request for word in words) else None


@pytest.mark.parametrize("fetch", [load, read])
@pytest.mark.parametrize("fault", [500, 503, 429, "refused"])
def test_an_outage_is_a_passing_fault(hub, fetch, fault):
    hub.script = failing(fault)
    if fault == "refused":
        hub.__exit__()
    with pytest.raises(TransientError, match=f"Cannot download .*org/.* from {hub.url}"):
        fetch()


@pytest.mark.parametrize("fetch", [load, read])
def test_a_silent_hub_is_not_waited_for_without_end(hub, monkeypatch, fetch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.3)
    hub.script = failing("silent", "/api/")
    with pytest.raises(TransientError):
        fetch()


@pytest.mark.parametrize(
    ("fetch", "file"),
    [
        (load, "chat_template.jinja"),
        (load, "generation_config.json"),
        (load, "tokenizer.json"),
        (load, "model-00002"),
        (read, "train.jsonl"),
    ],
)
@pytest.mark.parametrize(("fault", "method"), [(429, ""), ("broken", "GET")])
def test_a_file_that_does_not_arrive_is_not_taken_for_one_that_is_absent(
    hub, fetch, file, fault, method
):
    hub.script = failing(fault, method, "/resolve/", file)
    with pytest.raises(TransientError):
        fetch()
    hub.script = failing(503)  # Nor does what has arrived count as a whole model.
    with pytest.raises(TransientError):
        fetch()


def test_an_outage_that_ends_is_waited_out(hub, monkeypatch):
    monkeypatch.setenv("REFINE_STORE_RETRY_SECONDS", "300")
    hub.script = lambda _: 503 if len(hub.requests) <= 2 else None
    assert END in load().generation_config.eos_token_id
    hub.requests.clear()
    hub.script = lambda _: 503 if len(hub.requests) <= 10 else None
    assert len(read()) == 2


@pytest.mark.parametrize("fetch", [load, read])
def test_a_wrong_name_a_gate_and_offline_mode_are_input_errors(hub, monkeypatch, fetch):
    monkeypatch.setenv("REFINE_STORE_RETRY_SECONDS", "300")
    with pytest.raises(InputError, match="Check the"):
        fetch("org/absent")
    hub.script = failing("gated", "/resolve/")
    with pytest.raises(InputError, match="a gated"):
        fetch()
    # HF_DATASETS_OFFLINE sets only the latter.
    monkeypatch.setattr(constants if fetch is load else datasets.config, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    with pytest.raises(InputError):
        fetch()
    assert hub.requests == []


@pytest.mark.parametrize("fault", [503, 429])
def test_what_is_cached_loads_in_an_outage(hub, fault):
    load(), read()
    hub.script = failing(fault)
    assert END in load().generation_config.eos_token_id
    assert len(read()) == 2


def test_a_programs_own_requests_to_the_hub_get_no_time_limit_from_us(hub):
    before = [*huggingface_hub.get_session().event_hooks["request"]]
    load(), read()
    assert huggingface_hub.get_session().event_hooks["request"] == before


def test_vllm_is_started_only_once_its_weights_are_there(hub, monkeypatch):
    started = []
    monkeypatch.setattr("refine_core.models.names.find_spec", lambda _: os)
    monkeypatch.setattr("os.execve", lambda *call: started.append(call))
    hub.script = failing(503, "model-00002")
    with pytest.raises(TransientError):
        Server(MODEL, "mine", "127.0.0.1", 1).run("vllm")
    assert not started
    Server(MODEL, "mine", "127.0.0.1", 1, ["--revision=other"]).run("vllm")
    assert started


RUN = ("run", ROOT / "jobs/smoke/sft.yaml", "--output=run", f"--set=model={MODEL}")


@pytest.mark.real
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("command", "script"),
    [
        (RUN, failing(503)),
        (RUN, failing(500, "GET", "model-00002")),
        (("serve", MODEL, "--engine=transformers"), failing(500, "GET", "model-00002")),
    ],
    ids=["check", "worker", "serve"],
)
def test_a_command_tries_for_a_while_and_exits_with_175(model, tmp_path, command, script):
    with ScriptedHub(model) as hub:
        hub.script = script
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env = os.environ | own | {"REFINE_STORE_RETRY_SECONDS": "1"}
        done = subprocess.run(
            [*REFINE, *command], env=env, cwd=tmp_path, capture_output=True, text=True, check=False
        )
    assert done.returncode == 175, done.stderr
    assert f"The hub does not give the model {MODEL}. Trying for" in done.stderr
    assert "Traceback" not in done.stderr
