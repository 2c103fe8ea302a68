"""Stage I, in which the model imitates silver knowledge, and the Direct QA baseline."""

import logging
from collections.abc import Mapping, Sequence

from refine_core.context import Context, Summary
from refine_core.data.records import Choices
from refine_core.errors import InputError
from refine_core.methods.crystal.common import fitted, prompts_for
from refine_core.methods.crystal.formulas import Blocks
from refine_core.methods.crystal.prompts import Prompts
from refine_core.methods.crystal.settings import CrystalJob
from refine_core.models.labels import Labelled, continued
from refine_core.models.loading import ModelSpec
from refine_core.stages.supervised import SamplePrompt, Validation, train_supervised
from refine_core.training.algorithms.supervised import Row
from refine_core.training.setup import Setup
from refine_core.training.sources.base import like_batches

logger = logging.getLogger(__name__)

Pair = tuple[Choices, str]


def train_imitation(
    context: Context[CrystalJob],
    spec: ModelSpec,
    questions: Sequence[Choices],
    held: Sequence[Choices],
    silver: Mapping[str, Sequence[str]],
) -> Summary:
    """An epoch has two rows for each statement, since there are two modes."""
    job, how, size = context.job, context.job.imitation, context.job.imitation.batch_size
    setup = Setup(context, spec, how)
    prompts, limit = prompts_for(setup, [*questions, *held]), job.max_knowledge_tokens
    pairs = [(q, text) for q in questions for text in silver[str(q.id)] or [""]]
    if not (known := [pair for pair in pairs if pair[1]]):
        raise InputError("Only held-out questions have knowledge. Lower imitation.eval_size.")
    texts = {text for _, text in known}
    if cut := sum(len(setup.chat.encode(text)) > limit for text in texts):
        logger.warning(
            f"imitation: {cut} of {len(texts)} statements are cut to max_knowledge_tokens={limit}."
        )

    def stating(question: Choices, text: str) -> Labelled:
        target = [*setup.chat.encode(text), setup.chat.end_of_turn][:limit]
        return continued(prompts.introspection(question), target)

    def reasoning(question: Choices, text: str) -> dict[str, Labelled]:
        ids = setup.chat.encode(text)
        shown = prompts.statement(ids[:limit]) if len(ids) > limit else text
        return prompts.targets(question, shown, how.no_knowledge_weight > 0)

    steps = how.steps_for(len(known) + len(pairs), size)
    blocks = fitted(Blocks(how.introspection_steps, how.reasoning_steps), steps, context.stage)
    stated = sum(map(blocks.is_first, range(steps)))
    stating_batches = _batches(known, stated, size, job.seed, prompts)
    reasoning_batches = _batches(pairs, steps - stated, size, job.seed + 1, prompts)

    def batch(step: int) -> tuple[list[Row], dict[str, float]]:
        place = blocks.earlier_alike(step)
        if blocks.is_first(step):
            return [Row({"knowledge": stating(*pair)}) for pair in stating_batches[place]], {}
        return [Row(reasoning(*pair)) for pair in reasoning_batches[place]], {}

    # One statement of each question, so that an evaluation takes no longer with more of them.
    tried = [(question, next(iter(silver[str(question.id)]), "")) for question in held]
    rows = [
        Row(reasoning(q, text) | ({"knowledge": stating(q, text)} if text else {}))
        for q, text in tried
    ]
    weights = {"knowledge": 1, "reasoning": 1, "no_knowledge": how.no_knowledge_weight}
    shown = [
        SamplePrompt(
            prompts.introspection(q), {"id": q.id, "question": q.question, "reference": text}
        )
        for q, text in tried[: how.eval_samples]
    ]
    validation = Validation(rows, shown, limit, blocks.ends(steps), how.load_best_model_at_end)
    result = train_supervised(setup, steps, batch, weights, validation)
    return {"questions": len(questions), "rows": len(pairs), "held_out": len(held), **result}


def train_direct(
    context: Context[CrystalJob],
    spec: ModelSpec,
    questions: Sequence[Choices],
    held: Sequence[Choices],
    silver: Mapping[str, Sequence[str]],
) -> Summary:
    """An epoch has as many answers as one of imitation: one for each statement."""
    how = context.job.direct
    setup, size = Setup(context, spec, how), how.batch_size
    prompts = prompts_for(setup, [*questions, *held])
    steps = how.steps_for(sum(len(silver[str(q.id)]) or 1 for q in questions), size)
    batches = _batches([(q, "") for q in questions], steps, size, context.job.seed, prompts)

    def row_of(question: Choices) -> Row:
        return Row({"no_knowledge": prompts.answered(question)})

    def batch(step: int) -> tuple[list[Row], dict[str, float]]:
        return [row_of(question) for question, _ in batches[step]], {}

    checks = Blocks(how.reasoning_steps, how.reasoning_steps).ends(steps)
    validation = Validation(
        [*map(row_of, held)], checks=checks, keep_best=how.load_best_model_at_end
    )
    result = train_supervised(setup, steps, batch, {"no_knowledge": 1}, validation)
    return {"questions": len(questions), "held_out": len(held), **result}


def _batches(
    pairs: Sequence[Pair], count: int, size: int, seed: int, prompts: Prompts
) -> list[Sequence[Pair]]:
    def length(pair: Pair) -> int:
        return prompts.length(pair[0]) + len(pair[1].split())

    return like_batches(pairs, count, size, seed, length)
