"""What Crystal's training stages do alike."""

import logging
from collections.abc import Sequence

from refine_core.data.records import Choices
from refine_core.methods.crystal.formulas import Blocks
from refine_core.methods.crystal.prompts import Prompts
from refine_core.training.setup import Setup

logger = logging.getLogger(__name__)


def prompts_for(setup: Setup, questions: Sequence[Choices]) -> Prompts:
    limit = setup.context.job.max_question_tokens
    prompts = Prompts(setup.chat, limit)
    if count := prompts.count_shortened(questions):
        logger.warning(
            f"{setup.context.stage}: {count} questions are cut to max_question_tokens={limit}."
        )
    return prompts


def fitted(blocks: Blocks, steps: int, stage: str) -> Blocks:
    if (shorter := blocks.within(steps)) != blocks:
        logger.info(
            f"{stage}: to fit both modes into {steps} steps, their blocks have "
            f"{shorter.first} and {shorter.second}"
        )
    return shorter
