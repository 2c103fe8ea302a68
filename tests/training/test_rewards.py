import math

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import LlamaForSequenceClassification

from refine_core import InputError, RefineError
from refine_core.data.records import Problem
from refine_core.models import tiny
from refine_core.rollouts.reward_specs import RewardSpec
from refine_core.rollouts.rewards import Rollouts, WeightedRewards, check_rewards, total
from tests.helpers import job_of, lines, refine, report, sets
from tests.scripted_server import fault, reply
from tests.training.tools import REWARDS

PROBLEMS = [Problem(i, "q", "4", columns={"level": i}) for i in range(3)]
ROLLOUTS = Rollouts(PROBLEMS, ["<think>hm</think>4", "", "5"], [[1], [], [2]])


def rewards(*functions, weight=1):
    return WeightedRewards([RewardSpec(function=name, weight=weight) for name in functions])


def test_built_in_file_and_module_rewards_add_up_in_order():
    reward = rewards("accuracy", f"{REWARDS}:level", "trl.rewards:think_format_reward", weight=2)
    scores = reward.score(ROLLOUTS)
    assert [list(parts.values()) for parts in scores.parts] == [[1, None, 1], [0, 1, 0], [0, 2, 0]]
    assert [total(parts, reward.weights) for parts in scores.parts] == [4, 2, 4]
    assert scores.means == {"custom/seen": 3}


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["acuracy"], "Did you mean 'accuracy'"),
        (["missing.py:f"], "does not exist"),
        (["no_such_module:f"], "No module named"),
        ([f"{REWARDS}:digit"], "Did you mean 'digits'"),
        ([f"{REWARDS}:no_kwargs"], r"\*\*kwargs"),
        (["accuracy", "accuracy"], "two rewards named"),
    ],
)
def test_a_reward_that_cannot_load_is_named(functions, message):
    with pytest.raises(InputError, match=message):
        check_rewards([RewardSpec(function=name) for name in functions])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_few", r"returned \[1.0\] for 3 completions"),
        ("failing", r"ZeroDivisionError.*rewards_for_tests.py, line \d+"),
    ],
)
def test_a_reward_that_misbehaves_stops_the_run(name, message):
    with pytest.raises(RefineError, match=message):
        rewards(f"{REWARDS}:{name}").score(ROLLOUTS)


def scores_from(returned):
    problems = [Problem(i, "q", "4", columns={"returned": returned}) for i in range(2)]
    scores = rewards(f"{REWARDS}:returning").score(Rollouts(problems, ["a", "b"], [[], []]))
    return [parts["returning"] for parts in scores.parts]


@pytest.mark.parametrize(
    "returned",
    [
        *({"a": 1, "b": 2}, {0: 1.0, 1: 2.0}, {1, 2}, pd.DataFrame([[1, 2], [3, 4]])),
        *("12", b"12", ["1", "2"], np.array(["1", "2"]), 1.0, None, torch.tensor(1.0)),
        *([1, 2, 3], [[1], [2]], [{"score": 1}] * 2, torch.ones(2, 2), np.ones((2, 2))),
        *([1, math.inf], [-math.inf, 1], [1, 10**400], [1, 1j]),
    ],
    ids=lambda returned: repr(returned)[:20],
)
def test_a_malformed_return_is_refused(returned):
    with pytest.raises(InputError, match=r"for 2 completions\. Return a list with one finite"):
        scores_from(returned)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor, pd.Series])
def test_arrays_and_tensors_count_as_lists(kind):
    assert scores_from(kind([0.5, math.nan])) == [0.5, None]
    assert scores_from(kind([True, False])) == [1, 0]


@pytest.mark.filterwarnings("error")
def test_a_classifiers_column_of_logits_counts_as_a_list():
    logits = torch.tensor([[0.5], [2.0]], dtype=torch.bfloat16, requires_grad=True)
    assert scores_from(logits) == scores_from(np.array([[0.5], [2.0]])) == [0.5, 2]


def reward_model(folder, chat_template=tiny.CHATML, **changes):
    config = tiny.causal().config
    config.update({"num_labels": 1, "max_position_embeddings": 100, "pad_token_id": 0} | changes)
    torch.manual_seed(0)
    (model := LlamaForSequenceClassification(config)).save_pretrained(folder)
    tiny.tokenizer(chat_template).save_pretrained(folder)
    return model


@pytest.mark.parametrize("pad", [0, None])
@pytest.mark.parametrize("template", [tiny.CHATML, None], ids=["chat", "pair"])
def test_a_reward_model_scores_each_as_if_alone_and_none_that_is_too_long(tmp_path, pad, template):
    model, texts = reward_model(tmp_path, template, pad_token_id=pad), ["four", "x" * 100, "5"]
    specs = [RewardSpec(model=str(tmp_path)), RewardSpec(function="think_format")]
    reward = WeightedRewards(specs, job_of("ppo", precision="fp32"))
    parts = reward.score(Rollouts(PROBLEMS, texts, [[]] * 3)).parts
    assert parts[1] == {"model": None, "think_format": None}
    turns = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    for text, own in zip(texts[::2], parts[::2], strict=True):
        ids = tiny.tokenizer()(turns.format(text) if template else f"q{text}").input_ids
        assert own["model"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_only_a_trained_head_with_one_output_is_a_reward_model(tmp_path):
    reward_model(tmp_path / "two", num_labels=2)
    reward_model(tmp_path / "plain")
    plain = tiny.causal()
    plain.config.num_labels = 1
    plain.save_pretrained(tmp_path / "plain")
    for name, cause in (("two", "it has 2 outputs"), ("plain", "lack 1 weights, such as score")):
        with pytest.raises(InputError, match=cause):
            WeightedRewards([RewardSpec(model=str(tmp_path / name))])


def test_a_judge_sees_the_rubric_and_gold_and_a_reply_without_a_rating_is_unscored(server):
    def script(request):
        asked = request["messages"][0]["content"]
        assert "Be terse." in asked
        assert "<reference>\n4\n" in asked
        return reply(r"\boxed{7}" if "hm" in asked else r"\boxed{11}" if "\n5\n" in asked else "0")

    server.script = script
    spec = RewardSpec(judge={"model": "j", "url": server.url}, rubric="Be terse.", name="terse")
    parts = WeightedRewards([spec]).score(ROLLOUTS).parts
    assert parts == [{"terse": 0.7}, {"terse": 0.0}, {"terse": None}]
    server.script = lambda request: fault(400, "too many tokens")
    with pytest.raises(InputError, match=r"refused every prompt.*too many tokens"):
        WeightedRewards([spec]).score(ROLLOUTS)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"weight": 2}, "exactly one of"),
        ({"function": "accuracy", "model": "m"}, "exactly one of"),
        ({"judge": {"model": "j"}}, "must be served"),
        ({"model": "m", "rubric": "Be kind."}, "only a judge"),
    ],
)
def test_a_reward_has_one_source(spec, message):
    with pytest.raises(InputError, match=rf"ppo.rewards.0: .*{message}"):
        job_of("ppo", ppo={"rewards": [spec]})


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_job_trains_on_all_four_kinds_and_its_judge_may_move(tmp_path, server, method):
    reward_model(tmp_path / "model", max_position_embeddings=999)
    server.script = lambda request: reply(str(len(request["messages"][0]["content"]) % 11))

    def run(url, code=0):
        listed = f"accuracy, '{REWARDS}:digits', {{model: {tmp_path / 'model'}}}"
        listed += f", {{judge: {{model: j, url: '{url}'}}}}"
        keys = sets(f"{method}.rewards=[{listed}]", f"{method}.max_steps=2")
        keys += sets(f"{method}.soft_punish_cache=0")
        return refine(
            "run", f"jobs/smoke/{method}.yaml", "--output", tmp_path / "r", *keys, code=code
        )

    run(server.url)
    last = lines(tmp_path / f"r/{method}/metrics.jsonl")[-1]
    parts = [last[f"rewards/{name}/mean"] for name in ("accuracy", "digits", "model", "judge")]
    assert (all(parts[2:]), last["reward"]) == (True, pytest.approx(sum(parts), abs=1e-4))
    assert report(tmp_path / "r/audit")["metrics"]["reward"]["n"] == 8
    [audit] = report(tmp_path / "r/audit")["hacking"]
    assert [audit["figures"][f"{x}.reward"]["change"]["n"] for x in ("model", "judge")] == [8, 8]
    assert f"{method}: already done" in run(f"{server.url}/elsewhere").stderr
    reward_model(tmp_path / "model", max_position_embeddings=998)
    assert f"content of {method}.rewards has changed" in run(server.url, code=2).stderr
