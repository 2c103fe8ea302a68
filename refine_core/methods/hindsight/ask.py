"""`refine ask` with `--bad` and `--rounds`."""

import logging

from refine_core.context import Context
from refine_core.errors import InputError
from refine_core.generation.local import LocalGenerator
from refine_core.methods.hindsight.chains import Link, lead
from refine_core.methods.hindsight.settings import HindsightJob
from refine_core.methods.hindsight.template import set_marker
from refine_core.methods.hindsight.tokens import labelled
from refine_core.models.loading import ModelSpec

logger = logging.getLogger(__name__)


def steer(context: Context[HindsightJob], question: str, bad: bool, rounds: int) -> str:
    """A later round is a chain as in training: the last answer is marked as the one to beat."""
    job, how, marks = context.job, context.job.hindsight, context.job.feedback
    first, beaten, later, form = marks.good, marks.bad, marks.better, "np"
    if bad:
        first, beaten, later, form = marks.bad, marks.good, marks.worse, "pn"
    if bad and not how.trains_first("n"):
        raise InputError("This run did not train the bad marker by itself. Leave out --bad.")
    if rounds > 1 and (how.objective != "chains" or form not in how.forms):
        raise InputError(f"This run did not train chains of the form {form}. Leave out --rounds.")
    generator = LocalGenerator.load(ModelSpec.of(job, context.model_of(context.stage)), 1)
    set_marker(chat := generator.chat, None)
    prompt = chat.render([{"role": "user", "content": question}])
    ids, answer = chat.encode(prompt + lead(first)), ""
    for number in range(1, rounds + 1):
        [done] = generator.sample([ids], job.audit.sampling(job.seed), numbers=[number - 1])
        answer = chat.decode(done.content)
        if not done.ended:
            logger.warning(f"The answer was cut off at audit.max_tokens={job.audit.max_tokens}.")
        if number < rounds:
            logger.info(f"Round {number}: {answer}")
            ids = labelled(chat, prompt, [Link(lead(beaten), answer)])[0] + chat.encode(lead(later))
    return answer
