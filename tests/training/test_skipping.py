"""GRPO's `skip_tied_prompts`."""

from collections import Counter

import pytest
import torch

from refine_core.config.training import Grpo
from refine_core.rollouts.rewards import Scores
from refine_core.training.sources.base import data_order
from refine_core.training.sources.prompts import PromptSchedule
from tests.helpers import problems
from tests.training.test_resume import history, stop_after
from tests.training.tools import grpo, weights

ROWS = problems(20)
TYING = {problem.id for problem in ROWS[:15]}


def schedule(skips=True, rows=ROWS):
    return PromptSchedule(rows, Grpo(batch_size=4, num_generations=2, skip_tied_prompts=skips), 0)


def read(prompts, batches, ties):
    found = []
    for batch in batches:
        found += (own := [each.id for each in prompts.of_batch(batch)[::2]])
        prompts.finish(batch, [*map(ties, own)])
    return found


def test_a_prompt_that_keeps_tying_is_tried_ever_more_rarely_but_still_tried():
    found = read(prompts := schedule(), range(2000), TYING.__contains__)
    early, late = Counter(found[20:60]), Counter(found[2000:])
    shares = [sum(c[x] for x in TYING) / 15 / c[ROWS[-1].id] for c in (early, late)]
    assert shares[0] > 0.15
    assert shares[1] == pytest.approx(0.05, abs=0.01)
    assert len({*found[:20]}) == len(late) == 20
    # One group with a signal ends a prompt's run of ties.
    assert len({*read(prompts, range(2000, 3000), lambda _: False)[-39:]}) == 20


@pytest.mark.parametrize(("skips", "verdict"), [(False, True), (True, False), (True, None)])
def test_without_the_setting_or_without_ties_the_order_is_the_datas(skips, verdict):
    expected = [ROWS[row].id for row in data_order(20, 100, 0)]
    assert read(schedule(skips), range(50), lambda _: verdict) == expected


def test_batches_stay_full_when_all_prompts_tie():
    assert len(read(schedule(rows=ROWS[:1]), range(50), lambda _: True)) == 100


class MostlyTied:
    weights = {"own": 1.0}  # noqa: RUF012

    def score(self, rollouts):
        pairs = zip(rollouts.problems, rollouts.ids, strict=True)
        return Scores([{"own": 0.0 if p.id in TYING else ids[0] / 256} for p, ids in pairs])


@pytest.mark.parametrize("refills", [0, 2])
def test_fewer_groups_tie_and_a_resume_is_bit_identical(tmp_path, monkeypatch, refills):
    how = {"reward": MostlyTied(), "rows": ROWS, "max_steps": 16, "learning_rate": 3e-3}
    how |= {"batch_size": 10, "num_generations": 2, "max_completion_length": 2, "eval_size": 0}
    how |= {"skip_tied_prompts": True, "max_refill_rounds": refills}
    how |= {"job": {"checkpoint": {"every_steps": 9}}}
    grpo(tmp_path / "whole", **how)
    stop_after(monkeypatch, 11, grpo, tmp_path / "broken", **how)
    grpo(tmp_path / "broken", **how)
    whole, broken = tmp_path / "whole/grpo", tmp_path / "broken/grpo"
    assert (logged := history(whole)) == history(broken)
    assert torch.equal(weights(whole), weights(broken))
    assert logged[0]["frac_prompts_skipped"] == 0
    assert sum(line["frac_prompts_skipped"] for line in logged[-6:]) / 6 > 0.4
    assert sum(line["frac_reward_zero_std"] for line in logged[-6:]) / 6 < 0.55
