"""The paper's scalar baseline: PPO without a critic, rewarded by BLEU against the gold steps.

It starts from the loop's model, which with `loop.turns: 1` is the supervised one.
"""

from collections.abc import Sequence

from sacrebleu.metrics.bleu import BLEU

from refine_core.context import Context, Summary
from refine_core.data.records import Problem, Steps
from refine_core.methods.refiner.settings import RefinerJob
from refine_core.methods.refiner.tasks.verifier import Verifier
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Rollouts, Scores
from refine_core.stages.ppo import train_ppo


class Bleu:
    def __init__(self) -> None:
        self.weights, self._bleu = {"bleu": 1.0}, BLEU(effective_order=True)

    def score(self, rollouts: Rollouts) -> Scores:
        pairs = zip(rollouts.texts, rollouts.problems, strict=True)
        found = (self._bleu.sentence_score(text, [p.solution or ""]) for text, p in pairs)
        return Scores([{"bleu": each.score / 100} for each in found])


def train_baseline(
    context: Context[RefinerJob], verifier: Verifier, train: Sequence[Steps], held: Sequence[Steps]
) -> Summary:
    job, spec = context.job, ModelSpec.of(context.job, context.model_of("loop"))
    asked, aside = (
        [Problem(p.id, verifier.show(p.question), None, p.steps) for p in own]
        for own in (train, held)
    )
    return train_ppo(context, spec, asked, Bleu(), job.ppo, aside)
