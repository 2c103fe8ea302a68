"""The warm-up and the critic, and what they share with the loop."""

import logging
import math
from collections.abc import Sequence
from functools import cache

from refine_core.context import Summary
from refine_core.generation.generator import Sampling
from refine_core.methods.refiner.prompts import user
from refine_core.methods.refiner.settings import Supervised
from refine_core.models.labels import Labelled, continued
from refine_core.stages.supervised import SamplePrompt, Validation, train_supervised
from refine_core.telemetry import meter
from refine_core.training.algorithms.supervised import Row
from refine_core.training.setup import Setup
from refine_core.training.sources.base import like_batches

logger = logging.getLogger(__name__)

Pair = tuple[str, str]
"""An input and its target."""


class Encoder:
    """Input and target are each tokenised whole, so no end token is in the middle."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._chat = setup, setup.chat
        self._target = cache(lambda text: [*self._chat.encode(text), self._chat.end_of_turn])

    def prompt(self, text: str) -> list[int]:
        return self._chat.encode(self._chat.render([user(text)]))

    def labelled(self, pair: Pair) -> Labelled:
        return continued(self.prompt(pair[0]), self._target(pair[1]))

    def warn_of_unwritable(self, pairs: Sequence[Pair]) -> None:
        stage, limit = self._setup.context.stage, self._setup.context.job.audit.max_tokens
        targets, tokenizer = [self._target(text) for _, text in pairs], self._chat.tokenizer
        if long := sum(len(ids) > limit for ids in targets):
            logger.warning(f"{stage}: {long} targets are longer than audit.max_tokens={limit}.")
        if unknown := sum(tokenizer.unk_token_id in ids[:-1] for ids in targets):
            logger.warning(
                f"{stage}: {unknown} targets hold characters that the model cannot write."
            )

    def validation(
        self, how: Supervised, rows: Sequence[Row], items: int, pairs: Sequence[Pair]
    ) -> Validation:
        """`items` are trained on in an epoch, and the model answers the first of `pairs`."""
        steps, epoch = how.steps_for(items, how.batch_size), math.ceil(items / how.batch_size)
        prompts = [
            SamplePrompt(self.prompt(text), {"question": text, "reference": target})
            for text, target in pairs[: how.eval_samples]
        ]
        limit, checks = (
            self._setup.context.job.audit.max_tokens,
            {*range(epoch, steps, epoch), steps},
        )
        return Validation(rows, prompts, limit, checks, how.load_best_model_at_end)

    def sample(self, texts: Sequence[str], how: Sampling, first: int) -> list[str]:
        """The ranks share the work. Rows are numbered from `first`, for their random numbers."""
        setup, prompts = self._setup, [*map(self.prompt, texts)]
        generator = setup.generator(len(texts))

        def write(places: Sequence[int]) -> list[str]:
            numbers = [first + place for place in places]
            done = generator.sample([prompts[i] for i in places], how, None, numbers, False)
            return [self._chat.decode(each.content).strip() for each in done]

        with setup.inference(), meter.phase("sample"):
            return setup.rank_group.split(write, range(len(texts)))


def train_pairs(
    setup: Setup, how: Supervised, pairs: Sequence[Pair], held: Sequence[Pair]
) -> Summary:
    encoder, name = Encoder(setup), setup.context.stage
    encoder.warn_of_unwritable(pairs)
    rows, held_rows = ([Row({name: encoder.labelled(p)}) for p in own] for own in (pairs, held))
    steps, seed = how.steps_for(len(rows), how.batch_size), setup.context.job.seed
    batches = like_batches(rows, steps, how.batch_size, seed, lambda row: row.tokens)
    validation = encoder.validation(how, held_rows, len(rows), held)
    done = train_supervised(
        setup, steps, lambda n: (batches[n], {}), {name: 1}, validation, how.dropout
    )
    return {"rows": len(rows), "held_out": len(held), **done}
