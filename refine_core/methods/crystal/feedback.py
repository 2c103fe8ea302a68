"""Stage II: PPO on the model's statements, rewarded by its own reasoning, which trains in turn."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from statistics import fmean

from refine_core.context import Context, Summary
from refine_core.data.records import Choices, Id
from refine_core.data.sources import source_of
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.methods.crystal import formulas
from refine_core.methods.crystal.common import fitted, prompts_for
from refine_core.methods.crystal.prompts import Prompts
from refine_core.methods.crystal.reasoner import Thought, score_choices, think
from refine_core.methods.crystal.settings import CrystalJob, Feedback
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Rollouts, Scores
from refine_core.training.best import Best
from refine_core.training.history import Evaluation
from refine_core.training.ppo.trainer import Kind, Lessons, PpoRun
from refine_core.training.setup import Setup
from refine_core.training.zero import whole_weights

_NAME = "self_feedback"


class SelfFeedback:
    def __init__(
        self, run: PpoRun, prompts: Prompts, questions: Mapping[Id, Choices], how: Feedback
    ) -> None:
        self._run, self._prompts, self._questions, self._how = run, prompts, questions, how
        self.weights = {_NAME: 1.0}

    def score(self, rollouts: Rollouts) -> Scores:
        shape, count = self._how.reward_shape, len(rollouts.ids)
        questions = [self._questions[problem.id] for problem in rollouts.problems]
        cases = list(zip(questions, map(self._prompts.statement, rollouts.ids), strict=True))
        cases += [] if shape in formulas.WITHOUT_BASELINE else [(q, "") for q in questions]
        frozen = self._how.frozen_reward
        with self._run.reference() if frozen else nullcontext(self._run.trainer.model) as model:
            scores = score_choices(model, self._prompts, cases)
        informed, bare = scores[:count], scores[count:]
        rewards = [
            formulas.reward(own, without, question.gold, shape)
            for question, own, without in zip(questions, informed, bare or informed, strict=True)
        ]
        metrics = {
            name: [float(formulas.best(s) == q.gold) for q, s in zip(questions, own, strict=False)]
            for name, own in (("accuracy", informed), ("accuracy_no_knowledge", bare))
        }
        return Scores([{_NAME: reward} for reward in rewards], metrics)


def train_feedback(
    context: Context[CrystalJob],
    spec: ModelSpec,
    questions: Sequence[Choices],
    held: Sequence[Choices],
) -> Summary:
    how = context.job.ppo
    setup = Setup(context, spec, how)
    prompts, by_id = prompts_for(setup, [*questions, *held]), {q.id: q for q in questions}
    steps = how.steps_for(len(questions), how.batch_size)
    blocks = formulas.Blocks(how.ppo_steps, how.reasoning_steps)
    if how.schedule == "interleaved":
        blocks = fitted(blocks, steps, context.stage)

    def kind_of(step: int) -> Kind:
        if how.schedule == "interleaved":
            return "ppo" if blocks.is_first(step) else "lesson"
        return "both" if how.schedule == "joint" else "ppo"

    lessons = Lessons(
        kind_of,
        {"reasoning": 1, "no_knowledge": how.no_knowledge_weight},
        lambda problem, sample: prompts.targets(
            by_id[problem.id], prompts.statement(sample.content), how.no_knowledge_weight > 0
        ),
    )
    run = PpoRun(
        setup,
        how,
        [*map(prompts.as_problem, questions)],
        [*map(prompts.as_problem, held)],
        lambda run: SelfFeedback(run, prompts, by_id, how),
        lessons,
        needs_reference=how.frozen_reward,
    )
    trainer, checks = run.trainer, blocks.ends(steps)
    best = Best(setup, trainer.model, steps) if how.load_best_model_at_end and held else None
    generator = LocalGenerator(
        trainer.model, setup.chat, how.batch_size, check_stop=setup.rank_group.raise_if_stopping
    )
    greedy = Sampling(how.max_completion_length, 0, min_tokens=how.min_completion_length)

    def evaluate() -> Evaluation:
        with whole_weights(trainer), spec.autocast():
            thoughts = setup.rank_group.split(
                lambda part: think(generator, prompts, part, greedy, 1), held
            )
        found = _evaluation(thoughts, how)
        if best and trainer.steps_done in checks:
            best.consider(trainer.steps_done, found.metrics["accuracy"] or 0, found.metrics)
        return found

    return run.train(evaluate if held else None, checks, best)


def _evaluation(thoughts: Sequence[Thought], how: Feedback) -> Evaluation:
    """The accuracies are unweighted means over the data sets."""
    sets: dict[str | None, list[Thought]] = {}
    for thought in thoughts:
        sets.setdefault(source_of(thought.question), []).append(thought)

    def is_right(thought: Thought) -> bool:
        return formulas.best(thought.informed[0]) == thought.question.gold

    metrics = {
        "accuracy": fmean(fmean(map(is_right, own)) for own in sets.values()),
        "accuracy_no_knowledge": fmean(
            fmean(t.is_right_bare for t in own) for own in sets.values()
        ),
        "reward": fmean(thought.reward(how.reward_shape) for thought in thoughts),
    }
    shown = [
        {"id": t.question.id, "question": t.question.question, "response": t.statements[0]}
        | {"correct": is_right(t), "reward": t.reward(how.reward_shape)}
        for t in thoughts[: how.eval_samples]
    ]
    return Evaluation(metrics, shown)
