"""GRPO and PPO through `refine serve`. Without a GPU, the weights reach it from disk."""

from contextlib import closing, nullcontext
from copy import deepcopy
from statistics import fmean
from unittest import mock

import pytest
import torch

from refine_core.config.ranks import reserve_port
from refine_core.errors import InputError, TransientError
from refine_core.generation.generator import Sampling
from refine_core.models.labels import continued
from refine_core.models.logprobs import label_logprobs
from refine_core.rollouts.sync import client
from tests.kube import until
from tests.rollouts.policies import moved, opened
from tests.vllm.tools import LARGEST_GAP, gaps, on_two_ranks, rewards, serving, stop_after, train

pytestmark = pytest.mark.vllm
PROCESSED = "--logprobs-mode=processed_logprobs"
NCCL = '--weight-transfer-config={"backend": "nccl"}'


def at(url):
    return {"vllm_mode": "server", "vllm_server_base_url": url}


def sample(engine, version=0):
    with engine.synced(version):
        return [each.ids for each in engine.generator.sample([[1, 2, 3]], Sampling(8, 0))]


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    """As the chart starts it."""
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(model, reserve_port(), log, PROCESSED, NCCL, VLLM_SERVER_DEV_MODE="1") as root:
        yield root


@pytest.fixture(autouse=True)
def from_disk(monkeypatch):
    """On a machine with one GPU, NCCL would have it at both ends."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def test_grpo_learns_and_would_not_without_the_sync(url, model, tmp_path):
    settings = {"max_steps": 8, "batch_size": 16, "learning_rate": 3e-2, **at(url)}
    synced = train("grpo", tmp_path / "synced", model, **settings)
    sample(opened(model, tmp_path, **at(url))[1])  # The server has the base model again.
    with mock.patch.object(client.RolloutServer, "_load_from_disk"):
        stale = train("grpo", tmp_path / "stale", model, **settings)
    for logged in (synced, stale):
        print(f"rewards {rewards(logged)}, gaps {gaps(logged)}")
    assert rewards(synced)[0] < 0.4 < 0.8 < fmean(rewards(synced)[-3:])
    assert max(filter(None, gaps(synced))) < LARGEST_GAP
    assert fmean(rewards(stale)[-3:]) < 0.4
    assert gaps(stale)[0] < LARGEST_GAP < min(gaps(stale)[1:])
    assert list(tmp_path.rglob("0*.safetensors")) == []


@pytest.mark.parametrize(("method", "lora"), [("grpo", {"r": 4}), ("ppo", None)])
def test_it_draws_what_a_colocated_engine_does_also_after_a_resume(
    url, model, tmp_path, method, lora
):
    settings = {"reward": "mean_id", "max_steps": 4, "temperature": 0.7, "lora": lora}
    stop_after(3, method, tmp_path / "served", model, **settings, **at(url))
    served = train(method, tmp_path / "served", model, **settings, **at(url))
    assert rewards(served) == rewards(train(method, tmp_path / "own", model, **settings))
    assert max(gaps(served)) < LARGEST_GAP


def test_stages_in_turn_each_send_all_of_their_own_start(url, model, tmp_path):
    """The second trains only adapters, on a model that the server has never had."""
    train("grpo", tmp_path / "first", model, max_steps=2, learning_rate=5e-2, **at(url))
    start, how = str(tmp_path / "first/grpo/model"), {"reward": "mean_id", "lora": {"r": 4}}
    assert max(gaps(train("ppo", tmp_path / "second", start, **how, **at(url)))) < LARGEST_GAP
    assert max(gaps(train("grpo", tmp_path / "third", model, **how, **at(url)))) < LARGEST_GAP


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"tie_word_embeddings": False}])
def test_a_stage_whose_model_no_longer_fits_the_server_is_refused(url, model, tmp_path, change):
    def changed(own):
        own.config.update(change)
        return own

    with pytest.raises(InputError, match=f"has {next(iter(change))}=.* do not fit"):
        sample(opened(model, tmp_path, change=changed, **at(url))[1])


def test_a_folder_that_it_cannot_see_is_an_error_and_does_it_no_harm(url, model, tmp_path):
    _, engine = opened(model, tmp_path, **at(url))
    before, call = sample(engine), client.RolloutServer._call

    def elsewhere(self, verb, route, **body):
        if route == "collective_rpc":
            body["kwargs"]["weights_path"] += "-on-another-machine"
        return call(self, verb, route, **body)

    with (
        mock.patch.object(client.RolloutServer, "_call", elsewhere),
        pytest.raises(InputError, match="under that path"),
    ):
        sample(engine, 1)
    assert sample(opened(model, tmp_path, **at(url))[1]) == before


def test_another_runs_weights_do_not_pass_for_ours(url, model, tmp_path):
    _, ours = opened(model, tmp_path, **at(url))
    _, theirs = opened(model, tmp_path, change=moved, **at(url))
    assert (first := sample(ours)) != sample(theirs)
    assert sample(ours) == first
    with ours.synced(0):
        sample(theirs)
        with pytest.raises(TransientError, match="another run uses it"):
            ours.generator.sample([[1]], Sampling(1, 0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("sharding", ["deepspeed=null", "deepspeed=zero3", "fsdp=true"])
def test_the_first_of_two_ranks_sends_and_asks_for_both(url, model, tmp_path, sharding):
    logged = on_two_ranks("grpo", tmp_path, model, [sharding], lora="{}", **at(url))
    assert max(gaps(logged)) < LARGEST_GAP


@pytest.mark.exhaustive
def test_a_restart_is_noticed_and_an_ordinary_server_takes_no_weights(model, tmp_path):
    port, log = reserve_port(), tmp_path / "log"
    with serving(model, port, log, PROCESSED, VLLM_SERVER_DEV_MODE="1") as url:
        _, engine = opened(model, tmp_path, change=moved, **at(url))
        first = sample(engine)
        assert sample(opened(model, tmp_path, **at(url))[1]) != first
        assert sample(engine) == first
    with serving(model, port, log, PROCESSED, VLLM_SERVER_DEV_MODE="1"):
        with pytest.raises(TransientError, match="it restarted"):
            engine.generator.sample([[1]], Sampling(1, 0))
        assert sample(engine) == first
    with serving(model, port, log), pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
        sample(engine)
    assert "/collective_rpc" not in log.read_text()


def test_asynchronous_grpo_learns_and_resumes(url, model, tmp_path):
    settings = {"max_steps": 10, "batch_size": 16, "learning_rate": 3e-2, "max_staleness": 1}
    settings |= {"eval_size": 1, "eval_steps": 5, **at(url)}
    stop_after(5, "grpo", tmp_path, model, **settings)
    logged = train("grpo", tmp_path, model, **settings)
    assert [row["step"] for row in logged] == [*range(1, 11)]
    assert max(row["staleness/max"] for row in logged) == 1
    assert rewards(logged)[0] < 0.4 < 0.8 < logged[-1]["eval_reward"]
    assert gaps(logged)[0] < LARGEST_GAP < max(filter(None, gaps(logged)))


def test_a_request_stays_open_while_the_server_takes_new_weights(url, model, tmp_path):
    policy, engine = opened(model, tmp_path, **at(url))
    generator, sampling = engine.generator, Sampling(900, 1.0, min_tokens=900)
    sampler = generator.sampler(generator.decoding(sampling), nullcontext)
    start = deepcopy(policy.model)
    with engine.synced(0), closing(sampler):
        sampler.submit(row := generator.row([1, 2, 3], sampling, 0, 0))
        sample(engine)  # By now the long one has begun.
        moved(policy.model)
        with engine.synced(1):
            until(sampler.step, 300)
    drawn, labelled = torch.tensor(row.result.logprobs), continued([1, 2, 3], row.result.ids)
    is_old, is_new = (
        (torch.tensor(label_logprobs(each, [labelled])[0]) - drawn).abs() < 0.02
        for each in (start, policy.model)
    )
    switch = int(is_old.int().argmin())
    assert (row.version, len(drawn)) == (0, 900)
    assert 0 < switch < 900
    assert is_new[switch:].all()
