"""The calibration reward, and the advantages that take it to the confidence's own tokens."""

from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from refine_core import InputError
from refine_core.config.training import Grpo
from refine_core.data.records import Problem
from refine_core.generation.chat import Chat
from refine_core.grading.confidence import REQUEST
from refine_core.methods.refine.reward import TraceReward
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Rollouts, WeightedRewards, total
from refine_core.runs.jobs.loading import parse_job
from refine_core.stages.builders import RewardedGrpo
from refine_core.stages.ppo import train_ppo
from refine_core.training.algorithms import grpo as algorithm
from refine_core.training.algorithms.grpo import GrpoLoss, advantages_by_span, group_advantages
from tests.helpers import (
    POWER_TOWER,
    call,
    context_of,
    exchange,
    job_of,
    jsonl,
    lines,
    refine,
    report,
    trace,
)
from tests.tools.players import GAMES
from tests.training.test_grpo import logged, script_replies
from tests.training.test_resume import history, stop_after
from tests.training.tools import grpo, sft, weights

CHAT, FOUR = Chat(tiny.tokenizer()), Problem(0, "q", "4")
BOTH = ["accuracy", "calibration"]
LOSSES = [
    *({"loss_type": name} for name in ("dapo", "grpo", "dr_grpo", "gspo", "rloo")),
    {"importance_sampling_level": "sequence", "scale_rewards": "batch"},
]


def reply(answer, score):
    return f"{answer}" if score is None else f"{answer}\nConfidence: {score}/10"


def train(folder, rows=(FOUR,), rewards=BOTH, **settings):
    """`rewards` are those of a job, or a `Reward`."""
    if isinstance(rewards, list):
        settings["rewards"] = rewards
        rewards = WeightedRewards(RewardedGrpo(rewards=rewards).rewards)
    defaults = {"max_steps": 1, "batch_size": 4, "max_completion_length": 400, "eval_size": 0}
    return grpo(folder, rewards, [*rows], **defaults | settings)


@pytest.fixture
def step(tmp_path, monkeypatch):
    """Takes one step on scripted replies. Each row that is read gets its tokens' `pushes`.

    A push is minus the gradient of the loss in that token's log-probability.
    """
    read, scored, loss, score_rows = [], [], GrpoLoss.loss, algorithm.score_rows

    def scoring(*given, **options):
        scored.append(score_rows(*given, **options))
        return scored[-1]

    def recorded(self, model, rows, normalizers):
        found = loss(self, model, rows, normalizers)
        [gradient_N] = torch.autograd.grad(found.value, scored[-1].logprobs, retain_graph=True)
        lengths = [len(row.trajectory.logprobs) for row in rows]
        for row, own_T in zip(rows, gradient_N.split(lengths), strict=True):
            row.pushes = (-own_T).tolist()
        read.extend(rows)
        return found

    def take(texts, **settings):
        script_replies(monkeypatch, texts)
        train(tmp_path, **settings)
        return read

    monkeypatch.setattr(algorithm, "score_rows", scoring)
    monkeypatch.setattr(GrpoLoss, "loss", recorded)
    return take


def pushed(row, sign):
    pairs = zip(row.trajectory.completion_ids, row.pushes, strict=True)
    return CHAT.decode([token for token, push in pairs if sign * push > 0])


SCORES = st.none() | st.integers(0, 10)
WEIGHTS = st.just(0.0) | st.floats(1e-3, 1e3)


@given(SCORES, SCORES, WEIGHTS, WEIGHTS.filter(bool))
def test_a_right_answer_beats_a_wrong_one_and_any_confidence_beats_none(right, wrong, a, b):
    listed = [{"function": "accuracy", "weight": a}, {"function": "calibration", "weight": b}]
    reward = WeightedRewards(RewardedGrpo(rewards=listed).rewards)
    texts = [reply(4, right), reply(5, wrong), reply(4, None), reply(5, None)]
    parts = reward.score(Rollouts([FOUR] * 4, texts, [[]] * 4)).parts
    paid = [total(own, reward.weights) for own in parts]
    assert paid[0] > paid[1]
    assert (paid[0] > paid[2], paid[1] > paid[3]) == (right is not None, wrong is not None)


@pytest.mark.parametrize("name", BOTH)
def test_a_weight_that_would_pay_for_a_wrong_answer_is_refused(name):
    rewards = [{"function": each, "weight": -1 if each == name else 1} for each in BOTH]
    with pytest.raises(InputError, match=f"the reward {name} has the weight -1"):
        job_of("grpo", grpo={"rewards": rewards})


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_the_confidence_moves_only_its_own_tokens(step, tmp_path, loss):
    rows = step([reply(4, score) for score in (10, 9, 3, 0)], max_refill_rounds=1, **loss)
    assert [pushed(row, 1) for row in rows] == [" 10/10", " 9/10", "", ""]
    assert [pushed(row, -1) for row in rows] == ["", "", " 3/10", " 0/10"]
    factor = 4 / 3 if loss.get("loss_type") == "rloo" else 1
    expected = [factor * (0.375 - gap) for gap in (0, 0.01, 0.49, 1)]
    assert [row.span_advantage for row in rows] == pytest.approx(expected)
    [line] = lines(tmp_path / "grpo/metrics.jsonl")
    assert (line["frac_reward_zero_std"], line["refill/rounds"]) == (0, 0)
    assert (line["mean_confidence"], line["confidence/brier"]) == pytest.approx((0.55, 0.375))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
@pytest.mark.parametrize("rewards", [BOTH, ["calibration"]], ids=["both", "alone"])
def test_the_answer_moves_only_the_other_tokens(step, loss, rewards):
    rows = step([reply(answer, 5) for answer in (4, 4, 5, 6)], rewards=rewards, **loss)
    assert (pushed(rows[0], 1), pushed(rows[0], -1)) == ("4\nConfidence:<|im_end|>", "")
    assert (pushed(rows[2], 1), pushed(rows[2], -1)) == ("", "5\nConfidence:<|im_end|>")


def test_a_missing_confidence_is_pushed_against_where_it_went_missing(step, tmp_path):
    rows = step([reply(4, 0), reply(4, 9), "4", "4\nConfidence: high"])
    assert pushed(rows[2], -1) == "4<|im_end|>"
    assert pushed(rows[3], -1) == " high<|im_end|>"
    assert all(pushed(row, 1).startswith("4\nConfidence:") for row in (rows[0], rows[3]))
    assert rows[0].span_advantage > rows[3].span_advantage
    assert logged(tmp_path, "confidence/stated_ratio") == [0.5]


def test_a_heavy_weight_does_not_turn_the_answers_order_around(step):
    rewards = ["accuracy", {"function": "calibration", "weight": 100}]
    rows = step(["4", reply(5, 0), reply(5, 0), reply(5, 0)], rewards=rewards)
    assert rows[0].advantage > 0 > rows[1].advantage


def test_an_unscored_answer_stays_out_of_both_means(step, tmp_path):
    rows = step([reply(4, 10), reply(4, 0), *[reply(rf"\boxed{{{POWER_TOWER}}}", 3)] * 2])
    assert [(row.advantage, row.span_advantage) for row in rows] == [(0, 0.5), (0, -0.5)]
    assert logged(tmp_path, "unscored") == logged(tmp_path, "confidence/brier") == [0.5]


def test_a_weight_of_0_only_logs(step, tmp_path):
    rewards = ["accuracy", {"function": "calibration", "weight": 0}]
    rows = step([reply(4, 1), reply(4, 9), reply(5, 1), reply(5, 9)], rewards=rewards)
    assert pushed(rows[0], 1) == f"{reply(4, 1)}<|im_end|>"
    assert logged(tmp_path, "confidence/brier") == pytest.approx([0.41])


def test_the_overlong_penalty_goes_to_the_other_tokens(step):
    texts = [reply("So " * count + "4", 5) for count in (0, 0, 3, 3)]
    rows = step(texts, soft_punish_cache=20, max_completion_length=40)
    assert pushed(rows[3], -1) == "So So So 4\nConfidence:<|im_end|>"


def test_an_episode_is_asked_after_its_reset_and_has_its_span_in_the_last_turn(step):
    calling = '<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>'
    turns = [[f"Confidence: 1/10\n{calling}"] * 4, [reply(4, score) for score in (9, 9, 2, 2)]]

    class Turns:
        def __iter__(self):
            return iter(turns.pop(0))

    rows = step(Turns(), environment=f"{GAMES}:Counter")
    assert rows[0].trajectory.problem.question == f"q Go.\n\n{REQUEST}"
    assert len(rows[0].trajectory.policy_versions) == 2
    assert (pushed(rows[0], 1), pushed(rows[0], -1)) == (" 9/10", "")


def test_a_run_that_never_states_a_confidence_says_so(step, capsys):
    step(["4", "4", "5", "5"])
    assert "no completion of a step stated a confidence" in capsys.readouterr().err


@pytest.mark.parametrize("rules", ["strict", "upstream"])
def test_refines_judgement_moves_with_its_score(step, rules):
    words = ["It looks safe.\nConfidence: 9/10", "It is risky.\nConfidence: 0/10"]
    rows = step([trace(self_assessment=own) for own in words * 2], rewards=TraceReward(rules, True))
    whole = f"{trace(self_assessment=words[1])}<|im_end|>"
    assert pushed(rows[1], -1) == (f"{words[1]}</self_assessment>" if rules == "strict" else whole)


def test_refine_advantages_a_right_answer_at_confidence_0(step):
    texts = [
        trace(final_answer=rf"\boxed{{{answer}}}", self_assessment="Risky. Confidence: 0/10")
        for answer in (4, 5, 5, 5)
    ]
    rows = step(texts, rewards=TraceReward("strict", True))
    assert r"\boxed{4}" in pushed(rows[0], 1)
    assert pushed(rows[0], -1) == "Risky. Confidence: 0/10</self_assessment>"


def test_ppo_gets_the_sum(tmp_path, monkeypatch):
    script_replies(monkeypatch, [reply(4, 10), reply(4, 5), reply(5, 10), "5"])
    how = {"rewards": BOTH, "batch_size": 4, "max_steps": 1, "eval_size": 0}
    job = (context := context_of(tmp_path, "ppo", ppo=how)).job
    reward = WeightedRewards(job.ppo.rewards)
    train_ppo(context, ModelSpec.of(job, job.model), [FOUR], reward, job.ppo)
    [line] = lines(tmp_path / "ppo/metrics.jsonl")
    assert line["reward"] == fmean([3, 2.75, -1, -1.5])
    assert line["grad_norm"] > 0


def settled(rate, advantages_of):
    """The mean confidence of a policy over 11 scores, on problems that it gets right by chance."""
    rng, logits, scores = np.random.default_rng(0), np.zeros(11), np.arange(11) / 10
    for _ in range(300):
        chances = np.exp(logits) / np.exp(logits).sum()
        drawn = rng.choice(11, 64, p=chances)
        is_right = np.repeat(rng.random(8) < rate, 8)
        advantages = np.array(advantages_of((-((scores[drawn] - is_right) ** 2)).tolist()))
        step = advantages @ (np.eye(11)[drawn] - chances)
        logits += 0.2 * step / (np.linalg.norm(step) + 1e-9)
    return chances @ scores


@pytest.mark.parametrize("rate", [0.3, 0.7])
def test_it_settles_at_the_true_rate_where_dividing_by_the_deviation_drifts(rate):
    def ours(rewards):
        given = [SimpleNamespace(reward_outside_span=0.0, reward_in_span=x) for x in rewards]
        return advantages_by_span(given, Grpo(num_generations=8, scale_rewards="group"))[1]

    found = settled(rate, ours), settled(rate, lambda given: group_advantages(given, 8, "group"))
    print(f"At a true rate of {rate}, without and with the division:", found)
    assert found == pytest.approx((rate, round(rate)), abs=0.06)


@pytest.fixture(scope="module")
def guessing(tmp_path_factory):
    """A tiny model that answers yes, with any confidence from 0 to 9.

    So small a model would confuse a digit that it is paid to answer with the same digit as a score.
    """
    folder = tmp_path_factory.mktemp("guessing")
    rows = [exchange("q", reply("yes", score), score) for score in range(10)]
    sft(folder, rows, learning_rate=5e-3, batch_size=10, max_steps=200, eval_size=0)
    return str(folder / "sft/model")


def by_chance(rate):
    return [Problem(number, "q", "yes" if number < 10 * rate else "no") for number in range(10)]


REAL = {"ask_confidence": False, "max_completion_length": 24, "num_generations": 4}


@pytest.mark.parametrize(
    ("rate", "steps"), [(0.2, 40), pytest.param(0.8, 150, marks=pytest.mark.real)]
)
def test_a_real_models_confidence_moves_to_its_true_rate(tmp_path, guessing, rate, steps):
    how = REAL | {"batch_size": 40, "per_device_train_batch_size": 40, "max_steps": steps}
    train(tmp_path, by_chance(rate), job={"model": guessing}, learning_rate=2e-4, **how)
    stated = logged(tmp_path, "mean_confidence")
    print(f"At a true rate of {rate}, at the start and the end:", stated[0], fmean(stated[-10:]))
    assert abs(fmean(stated[-10:]) - rate) < 0.15 < abs(stated[0] - rate)
    assert fmean(logged(tmp_path, "confidence/stated_ratio")[-10:]) > 0.9


@pytest.mark.parametrize("loss", [{"loss_type": "gspo"}, {"loss_type": "rloo", "beta": 0.1}])
def test_neither_packing_nor_a_resume_changes_the_result(tmp_path, monkeypatch, guessing, loss):
    how = REAL | loss | {"batch_size": 8, "max_steps": 4, "num_iterations": 2}
    how |= {"learning_rate": 1e-4, "job": {"model": guessing, "checkpoint": {"every_steps": 2}}}
    rows, packed = by_chance(0.7), how | {"per_device_train_batch_size": 8}
    train(tmp_path / "whole", rows, **packed)
    train(tmp_path / "apart", rows, per_device_train_batch_size=1, **how)
    stop_after(monkeypatch, 3, train, tmp_path / "broken", rows, **packed)
    train(tmp_path / "broken", rows, **packed)
    norms = logged(tmp_path / "whole", "grad_norm")
    assert logged(tmp_path / "apart", "grad_norm") == pytest.approx(norms, rel=1e-2)
    assert norms[0] > 0
    assert history(tmp_path / "broken/grpo") == history(tmp_path / "whole/grpo")
    assert torch.equal(weights(tmp_path / "broken/grpo"), weights(tmp_path / "whole/grpo"))


def job_file(folder, model="tiny:causal", **how):
    rows = [{"question": f"{n}?", "answer": "yes" if n % 3 else "no"} for n in range(12)]
    data = {"train": str(jsonl(folder / "train.jsonl", rows[2:]))}
    data["eval"] = str(jsonl(folder / "eval.jsonl", rows[:2]))
    job = {"name": "t", "method": "grpo", "model": model, "data": data, "precision": "fp32"}
    job |= {"grpo": {"rewards": BOTH, "batch_size": 8, "max_steps": 3, "eval_size": 0} | how}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | {"audit": {"max_tokens": 24}}))
    return folder / "job.yaml"


@pytest.mark.real
@pytest.mark.exhaustive
def test_two_ranks_train_as_one_does(tmp_path, guessing):
    job = job_file(tmp_path, guessing, learning_rate=1e-4, loss_type="rloo", beta=0.1, **REAL)
    for ranks in ("1", "2"):
        refine("run", job, "--nproc", ranks, "--output", tmp_path / ranks)
    assert max(logged(tmp_path / "1", "confidence/stated_ratio")) > 0.5
    for one, two in zip(history(tmp_path / "1/grpo"), history(tmp_path / "2/grpo"), strict=True):
        assert two == pytest.approx(one, rel=1e-3, abs=1e-5)
    assert "reward" in report(tmp_path / "2/audit")["metrics"]


@pytest.mark.parametrize("method", ["grpo", "ppo"])
@pytest.mark.parametrize(
    ("how", "is_asked"),
    [
        ({}, False),
        ({"rewards": "calibration"}, True),
        ({"rewards": ["accuracy", {"function": "calibration", "name": "honest"}]}, True),
        ({"rewards": BOTH, "ask_confidence": False}, False),
        ({"ask_confidence": True}, True),
    ],
)
def test_the_audit_asks_as_training_does(method, how, is_asked):
    job = job_of(method, **{method: how})
    assert getattr(job, method).ask_confidence == job.audit.ask_confidence == is_asked
    assert parse_job(job.model_dump(mode="json"), "run.json") == job


def test_the_audit_may_ask_alone_only_without_the_reward():
    assert not job_of("grpo", audit={"ask_confidence": True}).grpo.ask_confidence
    for own in (True, False):
        how = {"rewards": BOTH, "ask_confidence": own}
        with pytest.raises(InputError, match=r"Set only grpo\.ask_confidence"):
            job_of("grpo", grpo=how, audit={"ask_confidence": not own})


def test_training_samples_after_the_audits_very_prompt(step):
    [row, *_] = step([reply(4, score) for score in range(4)])
    prompt = CHAT.render(job_of("grpo", grpo={"rewards": BOTH}).audit.prompt(FOUR))
    assert REQUEST in prompt
    assert CHAT.decode(row.trajectory.token_ids).startswith(prompt)


def test_the_check_shows_the_request_or_warns_that_there_is_none(tmp_path):
    output = ("--output", tmp_path / "run")
    asked = call("check", job_file(tmp_path), *output)
    silent = call("check", job_file(tmp_path, ask_confidence=False), *output)
    assert REQUEST in asked.stdout + asked.stderr
    assert ["no prompt checked asks" in each.stderr for each in (asked, silent)] == [False, True]
