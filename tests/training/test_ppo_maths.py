from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from refine_core.config.training import Ppo
from refine_core.generation.loading import load_chat
from refine_core.models.labels import continued
from refine_core.models.loading import ModelSpec, load_model
from refine_core.models.value_head import add_value_head
from refine_core.training.algorithms import ppo_maths as maths
from refine_core.training.algorithms.ppo import (
    SAMPLED,
    Estimates,
    Policy,
    PpoLoss,
    PpoRow,
    experiences,
)
from refine_core.training.algorithms.supervised import Supervised, count_labels


def t(*values):
    return torch.tensor(values, dtype=torch.float64)


def near(*values):
    return pytest.approx(list(values), abs=1e-5)


def test_normalization_uses_the_sample_deviation():
    scale = maths.Normalization.of([0.5, -0.1, 0.2, 0])
    assert [scale.gain, scale.bias, scale(0.5)] == near(3.779645, -0.566947, 1.322876)


@pytest.mark.parametrize("rewards", [[], [0.3], [0.3, 0.3 + 1e-8]])
def test_rewards_without_a_spread_keep_their_scale(rewards):
    assert maths.Normalization.of(rewards).gain == 1


def test_token_rewards_and_their_whitening():
    rewards = maths.token_rewards(t(-1, -0.5, -0.2), t(-1.2, -0.4, -0.7), 1, kl_coef=0.2)
    assert rewards.tolist() == near(-0.04, 0.02, 0.9)
    [whitened] = maths.whiten([rewards], keep_mean=True)
    assert whitened.tolist() == near(-0.482443, -0.342804, 1.705247)


def test_advantages_returns_and_their_whitening():
    advantages, returns = maths.gae(t(-0.04, 0.02, 0.9), t(0.1, 0.2, 0.3), gamma=1, lam=0.95)
    assert advantages.tolist() == near(0.7155, 0.69, 0.6)
    assert returns.tolist() == near(0.8155, 0.89, 0.9)
    assert maths.whiten([advantages])[0].tolist() == near(0.94867, 0.43397, -1.38264)
    assert torch.cat(maths.whiten([t(0), t(4, 8)])).tolist() == near(-1.224745, 0, 1.224745)


def test_the_clipped_losses():
    policy = maths.policy_losses(t(1.5, 0.5, 1.5), t(1, -1, -1), 0.2).mean()
    assert [policy, maths.value_losses(t(0.5), t(0), t(1), 0.2).mean()] == near(0.366667, 0.32)


@given(st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1), st.floats(0, 1))
def test_at_lambda_one_a_return_is_the_discounted_sum(steps, gamma):
    rewards, values = zip(*steps, strict=True)
    sums = [sum(gamma**i * r for i, r in enumerate(rewards[n:])) for n in range(len(steps))]
    assert maths.gae(t(*rewards), t(*values), gamma, 1)[1].tolist() == near(*sums)


def test_a_samplers_gap_reweighs_each_token_up_to_a_limit():
    def advantages(drawn):
        estimates = Estimates([-3, -3], [0.5, 0], [-3, -3])
        made, _ = experiences([SimpleNamespace(logprobs=drawn)], [estimates], [1], Ppo())
        return made[0].advantages_T

    assert (advantages([-2.9, -9]) / advantages([-3, -3])).tolist() == near(0.904837, 3)


@pytest.mark.parametrize("name", ["tiny:causal", "tiny:seq2seq"])
def test_extra_padding_changes_no_loss_and_no_gradient(name):
    """Together, every row is padded to the longest prompt and reply. Alone, none is."""
    model = load_model(spec := ModelSpec(name, precision="fp32"), load_chat(spec))
    add_value_head(model)
    torch.manual_seed(0)
    torch.nn.init.normal_(model.value_head.weight, std=0.1)
    how = Ppo(temperature=0.7, min_completion_length=2, whiten_rewards=True)
    prompts, sizes = [[5] * size + [257] for size in (2, 40, 9)], (30, 3, 7)
    estimates = [Estimates(*(-5 - torch.rand(3, size)).tolist()) for size in sizes]
    made, _ = experiences(estimates, estimates, [1, -1, 0.5], how)
    rows = [
        PpoRow(
            {
                SAMPLED: continued(prompt, [*range(size - 1), 257]),
                "lesson": continued(prompt * 2, [7] * taught),
            },
            experience=each,
        )
        for prompt, size, taught, each in zip(prompts, sizes, (1, 4, 2), made, strict=True)
    ] + [PpoRow()]
    algorithm = PpoLoss(how, Policy.of(model, how), Supervised({"lesson": 0.5}))

    def loss_and_gradient(parts):
        model.zero_grad()
        loss = sum(algorithm.loss(model, part, count_labels(rows)).value for part in parts)
        loss.backward()
        return loss.item(), torch.cat([weight.grad.flatten() for weight in model.parameters()])

    together, alone = loss_and_gradient([rows]), loss_and_gradient([[row] for row in rows])
    assert together[0] == pytest.approx(alone[0], rel=1e-6)
    assert (together[1] - alone[1]).norm() < 1e-5 * alone[1].norm()


def test_the_value_head_reads_t5s_last_state_as_it_is():
    model, states = (
        load_model(spec := ModelSpec("tiny:seq2seq", precision="fp32"), load_chat(spec)),
        [],
    )
    add_value_head(model)
    torch.nn.init.normal_(model.value_head.weight)
    model.decoder.register_forward_hook(lambda _, __, output: states.append(output[0]))
    value = model(torch.tensor([[1, 2]]), decoder_input_ids=torch.tensor([[3, 4]])).value
    assert torch.allclose(value, model.value_head(states[0])[..., 0], atol=1e-4)
