"""Stage II: PPO on the model's statements, rewarded by its own reasoning, which trains in turn."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from statistics import fmean

from refine_core.context import Context, Summary
from refine_core.data.records import Choices, Id
from refine_core.data.sources import source_of
from refine_core.generation.generator import Sampling
from refine_core.methods.crystal import formulas
from refine_core.methods.crystal.common import fitted, prompts_for
from refine_core.methods.crystal.prompts import Prompts
from refine_core.methods.crystal.reasoner import Thought, score_choices, think
from refine_core.methods.crystal.settings import CrystalJob, Feedback
from refine_core.models.labels import Labelled
from refine_core.models.loading import ModelSpec
from refine_core.rollouts.rewards import Rollouts, Scores
from refine_core.rollouts.trajectory import Trajectory
from refine_core.stages.ppo import PpoRun
from refine_core.training.evaluation import Evaluation, Evaluator
from refine_core.training.setup import Reference, Setup
from refine_core.training.sources.ppo import AuxiliaryTask, StepKind

_NAME = "self_feedback"


class SelfFeedback:
    def __init__(
        self, reference: Reference, prompts: Prompts, questions: Mapping[Id, Choices], how: Feedback
    ) -> None:
        self._reference, self._prompts = reference, prompts
        self._questions, self._how = questions, how
        self.weights = {_NAME: 1.0}

    def score(self, rollouts: Rollouts) -> Scores:
        shape, count = self._how.reward_shape, len(rollouts.ids)
        questions = [self._questions[problem.id] for problem in rollouts.problems]
        cases = list(zip(questions, map(self._prompts.statement, rollouts.ids), strict=True))
        cases += [] if shape in formulas.WITHOUT_BASELINE else [(q, "") for q in questions]
        frozen = self._how.frozen_reward
        with self._reference() if frozen else nullcontext(self._reference.model) as model:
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

    def kind_of(step: int) -> StepKind:
        if how.schedule == "interleaved":
            return "ppo" if blocks.is_first(step) else "supervised"
        return "both" if how.schedule == "joint" else "ppo"

    def targets(trajectory: Trajectory) -> dict[str, Labelled]:
        ids = trajectory.completion_ids
        statement = prompts.statement(ids if trajectory.is_truncated else ids[:-1])
        return prompts.targets(by_id[trajectory.problem.id], statement, how.no_knowledge_weight > 0)

    def evaluate(_: int) -> Evaluation:
        generator = setup.generator(how.batch_size)
        greedy = Sampling(how.max_completion_length, 0, min_tokens=how.min_completion_length)
        with setup.inference():
            thoughts = setup.rank_group.split(
                lambda part: think(generator, prompts, part, greedy, 1), held
            )
        return _evaluation(thoughts, how)

    task = AuxiliaryTask(
        kind_of, {"reasoning": 1, "no_knowledge": how.no_knowledge_weight}, targets
    )
    asked, aside = ([*map(prompts.as_problem, own)] for own in (questions, held))
    run = PpoRun(setup, how, asked, aside, task, needs_reference=how.frozen_reward)
    evaluator = Evaluator(evaluate, blocks.ends(steps), how.load_best_model_at_end)
    reward = SelfFeedback(run.reference, prompts, by_id, how)
    return run.train(reward, evaluator, reward_runs_policy=True)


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
    return Evaluation(metrics, shown, metrics["accuracy"])
