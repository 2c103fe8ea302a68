"""Our steps compute what TRL's do, and leave out what they need not compute."""

import pytest
import torch

from refine_core.models.fast.packing import Pack
from refine_core.rollouts.rewards import Scores
from tests.helpers import problems
from tests.training.parity import SOME, Case, OneGroupTies, gaps, record, repeat_with_trl
from tests.training.test_grpo import logged
from tests.training.tools import grpo, on_each_step


@pytest.mark.parametrize("case", SOME, ids=str)
def test_loss_and_gradient_are_trls(tmp_path, case):
    assert max(gaps(tmp_path, case)) < 1e-5


@pytest.mark.parametrize(
    "case", [Case("qwen3_moe", "dapo", "kl gap"), Case("qwen3_moe", "gspo")], ids=str
)
def test_the_metrics_have_trls_names_and_values(tmp_path, case):
    """TRL averages the means of its passes, so this has one pass a step."""
    ours = record(tmp_path, case)
    for own, theirs in zip(ours["logs"], repeat_with_trl(tmp_path, case, ours)[1], strict=True):
        # Our entropy is an estimate, and the other three are of TRL's own run.
        names = theirs.keys() - {"entropy", "epoch", "num_tokens", "step_time"}
        assert {n: own.get(n) for n in names} == pytest.approx(
            {n: theirs[n] for n in names}, rel=1e-4, abs=1e-5
        )


def test_rloo_corrects_each_token_for_the_sampler_as_dr_grpo_does(tmp_path, monkeypatch):
    """TRL's RLOO has no correction. In a batch's first step, the two differ only by a factor."""
    monkeypatch.setattr(
        OneGroupTies,
        "score",
        lambda _, given: Scores([{"score": float(sum(ids))} for ids in given.ids]),
    )
    rloo, dr_grpo = (
        torch.cat(
            [
                x.flatten()
                for x in record(tmp_path / loss, Case("llama", loss, "gap"))["gradients"][
                    0
                ].values()
            ]
        )
        for loss in ("rloo", "dr_grpo")
    )
    assert (rloo - 12 * 4 / 3 * dr_grpo).norm() < 1e-5 * rloo.norm()


def test_a_prompt_is_read_once_a_tied_group_never_and_no_pass_is_repeated(tmp_path):
    passes = []

    def count(model, _, named):
        if model.training and isinstance(pack := named["attend"].__self__, Pack):
            passes.append((len(pack.places), named["input_ids"].numel()))

    with on_each_step(
        lambda n, setup: n or setup.model.register_forward_pre_hook(count, with_kwargs=True)
    ) as seen:
        grpo(tmp_path, OneGroupTies(), problems(2), max_steps=2, num_iterations=2, eval_size=0)
    chat = seen[0].chat
    prompt = chat.encode(chat.render(problems(2)[1].prompt))
    trained, again = passes
    assert (trained[0], again) == (4, trained)
    assert len(prompt) < trained[1] <= len(prompt) + 4 * 7


def test_the_rounding_of_a_tied_reward_teaches_nothing(tmp_path):
    class Tied:
        weights = {"score": 1.0}  # noqa: RUF012

        def score(self, rollouts):
            return Scores([{"score": 0.1}] * len(rollouts.ids))

    assert sum([0.1] * 3) / 3 != 0.1
    grpo(tmp_path, Tied(), max_steps=1, batch_size=3, num_generations=3, require_signal=False)
    assert logged(tmp_path, "grad_norm") == [0]


def test_the_entropy_is_logged_for_rows_that_are_not_read(tmp_path):
    grpo(tmp_path, reward="constant", max_steps=1, require_signal=False)
    uniform = torch.tensor(258.0).log().item()
    assert logged(tmp_path, "entropy") == [pytest.approx(uniform, abs=0.15)]
