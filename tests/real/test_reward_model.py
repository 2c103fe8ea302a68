"""A reward model on two ranks of each backend: TRL's gradients, the export, and a resume."""

import pytest
import torch

from tests.real.test_parity import assert_small, on_two_ranks
from tests.training.reward_parity import TWO_RANKS, gaps
from tests.training.test_resume import history
from tests.training.tools import weights

pytestmark = pytest.mark.real


@pytest.mark.parametrize("which", ["some", pytest.param("every", marks=pytest.mark.exhaustive)])
def test_on_two_ranks(tmp_path, which):
    on_two_ranks("tests.training.reward_parity", tmp_path, which)
    found = []
    for case in TWO_RANKS[which]:
        folder = tmp_path / str(case)
        whole, broken = folder / "whole/reward_model", folder / "broken/reward_model"
        assert history(broken) == history(whole), case
        assert torch.equal(weights(broken), weights(whole)), case
        found.append(gaps(folder, case, torch.load(folder / "1.pt")))
    assert_small(found, TWO_RANKS[which])
