"""The fast GRPO step computes what TRL's does, and leaves out what it need not compute."""

import pytest
import torch

from refine_core.models.fast.packing import Pack
from refine_core.rollouts.rewards import Scores
from tests.helpers import problems
from tests.training.parity import SOME, OneGroupTies, gaps
from tests.training.test_grpo import logged, trainer_for
from tests.training.tools import grpo


@pytest.mark.parametrize("case", SOME, ids="-".join)
def test_loss_and_gradient_are_trls(tmp_path, case):
    assert max(gaps(tmp_path, case)) < 1e-5


def passes_of(trainer):
    """How many rows each pass of a training reads, apart from sampling."""
    found = []

    def count(model, _, named):
        if model.training and isinstance(pack := named["attend"].__self__, Pack):
            found.append((len(pack.places), named["input_ids"].numel()))

    trainer.model.register_forward_pre_hook(count, with_kwargs=True)
    trainer.train()
    return found


def test_a_prompt_is_read_once_a_tied_group_never_and_no_pass_is_repeated(tmp_path):
    settings = {"max_steps": 2, "num_iterations": 2, "num_generations": 4}
    trainer = trainer_for(tmp_path, problems(2), OneGroupTies(), **settings)
    first, _, trained, again = sorted(passes_of(trainer))
    chat = trainer.processing_class
    prompt = chat.apply_chat_template(problems(2)[1].prompt, add_generation_prompt=True).input_ids
    assert (first, trained[0], again) == ((1, 1), 4, trained)
    assert len(prompt) < trained[1] <= len(prompt) + 4 * 7


def test_the_rounding_of_a_tied_reward_teaches_nothing(tmp_path):
    class Tied:
        weights = {"score": 1.0}  # noqa: RUF012

        def score(self, rollouts):
            return Scores([{"score": 0.9}] * len(rollouts.ids))

    assert torch.full((7,), 0.9).nanmean() != 0.9
    trainer = trainer_for(
        tmp_path, problems(2), Tied(), max_steps=1, batch_size=7, num_generations=7
    )
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] == 0


def test_the_entropy_is_logged_for_rows_that_are_not_read(tmp_path):
    grpo(tmp_path, reward="constant", max_steps=1)
    uniform = torch.tensor(258.0).log().item()
    assert logged(tmp_path, "entropy") == [pytest.approx(uniform, abs=0.15)]
