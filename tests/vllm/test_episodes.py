"""Episodes with an environment on vLLM: beside training, on a rollout server, and in audits."""

import pytest
import torch

from refine_core.config.ranks import reserve_port
from refine_core.training.algorithms.base import LOGPROB_GAP
from tests.helpers import call, lines
from tests.tools import players
from tests.tools.players import GAMES, checked_trajectories, without_times
from tests.training.test_resume import stop_after
from tests.training.tools import weights
from tests.vllm.test_rollout_server import PROCESSED, at, from_disk  # noqa: F401
from tests.vllm.tools import LARGEST_GAP, engines, serving

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return players.caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def url(caller, tmp_path_factory):
    flags = PROCESSED, "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(caller, reserve_port(), log, *flags, VLLM_SERVER_DEV_MODE="1") as root:
        yield root


def train(method, folder, model, **settings):
    with engines():
        players.train(method, folder, model, {"engine": "vllm"}, **settings)


def check(found):
    print(f"{len(found)} trajectories, largest gap {max(gap for _, gap in found):.2g}")
    assert max(gap for _, gap in found) < LARGEST_GAP
    assert {2, 3} <= {len(each.policy_versions) for each, _ in found}


@pytest.mark.parametrize("other", ["served", pytest.param("vllm", marks=pytest.mark.exhaustive)])
def test_an_audit_plays_the_same_episodes_there_as_here(url, caller, tmp_path, other):
    """It comes first, while the server has the weights that it started with."""
    flags = ["--environment", f"{GAMES}:Counter", "--data", "builtin:seeds", "--max-eval", 2]
    flags += ["--temperature", 0, "--max-tokens", 200, "--max-turns", 3]
    ways = {
        "served": ["--model", "mine", "--endpoint", f"{url}/v1"],
        "vllm": ["--model", caller, "--engine", "vllm"],
        "local": ["--model", caller, "--engine", "transformers"],
    }
    found = []
    for name in ("local", other):
        call("audit", *flags, *ways[name], "--output", tmp_path / name)
        found.append([row["episode"] for row in lines(tmp_path / name / "responses.jsonl")])
    assert found[0] == found[1]
    assert found[0][0]["turns"][1]["role"] == "tool"


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_colocated_the_trained_tokens_are_the_sampled_ones_and_a_run_resumes(
    caller, tmp_path, monkeypatch, method
):
    with checked_trajectories() as found:
        train(method, tmp_path / "whole", caller, max_steps=3)
    check(found)
    stop_after(monkeypatch, 3, train, method, tmp_path / "broken", caller, max_steps=3)
    train(method, tmp_path / "broken", caller, max_steps=3)
    whole, broken = (tmp_path / name / method for name in ("whole", "broken"))
    logs = [without_times(lines(each / "metrics.jsonl")) for each in (whole, broken)]
    assert logs[0] == logs[1]
    assert torch.equal(weights(broken), weights(whole))


def test_so_they_are_on_a_rollout_server(url, caller, tmp_path):
    with checked_trajectories() as found:
        train("grpo", tmp_path, caller, **at(url))
    check(found)


@pytest.mark.parametrize("mode", ["colocate", "server"])
def test_episodes_go_on_across_updates(url, caller, tmp_path, mode):
    how = {"max_steps": 3, "max_staleness": 1, "eval_size": 1, "learning_rate": 1e-5}
    train("grpo", tmp_path, caller, environment="Uneven", **how, **at(url) | {"vllm_mode": mode})
    logged = lines(tmp_path / "grpo/metrics.jsonl")
    assert [row["staleness/max"] for row in logged][:2] == [0, 1]
    assert min(row["tools/turns"] for row in logged) > 1
    assert logged[0][f"{LOGPROB_GAP}/max"] < LARGEST_GAP
    assert logged[-1]["eval_reward"] is not None
