"""The model's two modes without gradient: writing statements, and scoring choices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from refine_core.data.records import Choices
from refine_core.errors import RefineError
from refine_core.generation.decoding import room
from refine_core.generation.generator import Sampling
from refine_core.generation.local import TokenGenerator
from refine_core.methods.crystal import formulas
from refine_core.methods.crystal.formulas import Decision, Rule, Scores
from refine_core.methods.crystal.prompts import Prompts
from refine_core.models.labels import continued
from refine_core.models.logprobs import label_logprobs, like_lengths, logits_of
from refine_core.storage.journal import UNKEPT, Journal


@torch.no_grad()
def score_choices(
    model: Any,
    prompts: Prompts,
    cases: Sequence[tuple[Choices, str]],
    journal: Journal = UNKEPT,
    title: str | None = None,
) -> list[Scores]:
    """Each case is a question and a statement, or an empty one. Equal cases are read once."""
    keys = [(prompts.text(question), statement) for question, statement in cases]
    distinct = dict(zip(keys, cases, strict=True))
    inputs = [prompts.reasoning(*case) for case in distinct.values()]
    sizes = [len(question.choices) for question, _ in distinct.values()]
    room(model.config, max(map(len, inputs), default=0))
    letters = prompts.letters[: max(sizes, default=0)]
    if all(len(ids) == 1 for ids in letters) and len({*map(tuple, letters)}) == len(letters):

        def compute(batch: list[int], advance: Callable[[float], None]) -> list[list[float]]:
            rows = [continued(inputs[i], letters[0]) for i in batch]
            logits = logits_of(model, rows, [ids[0] for ids in letters]).tolist()
            advance(len(batch))
            return [own[: sizes[i]] for i, own in zip(batch, logits, strict=True)]

        found = journal.open([inputs, sizes], title).work(like_lengths(inputs), compute, title)
    else:
        rows = [
            continued(ids, own) for ids, n in zip(inputs, sizes, strict=True) for own in letters[:n]
        ]
        sums = map(sum, label_logprobs(model, rows, title=title, journal=journal))
        found = [[next(sums) for _ in range(size)] for size in sizes]
    if not torch.tensor([score for scores in found for score in scores]).isfinite().all():
        raise RefineError(
            "The model's scores are not numbers, so its weights have diverged. "
            "Train it with a lower learning_rate."
        )
    by_key = dict(zip(distinct, found, strict=True))
    return [by_key[key] for key in keys]


@dataclass(frozen=True)
class Thought:
    """One question's statements, the scores under each, and the scores under none."""

    question: Choices
    statements: list[str]
    informed: list[Scores]
    bare: Scores

    def decide(self, rule: Rule, bare_votes: bool) -> tuple[Decision, str]:
        """Return the decision, and the statement behind it, which is empty if none is."""
        voters = [*self.informed, self.bare] if bare_votes or not self.informed else self.informed
        decision = formulas.combine(voters, rule)
        return decision, [*self.statements, ""][decision.statement]

    @property
    def is_right_bare(self) -> bool:
        return formulas.best(self.bare) == self.question.gold

    def reward(self, shape: formulas.Shape = "tanh_margin") -> float:
        gold = self.question.gold
        return fmean(formulas.reward(scores, self.bare, gold, shape) for scores in self.informed)


def think(
    generator: TokenGenerator,
    prompts: Prompts,
    questions: Sequence[Choices],
    sampling: Sampling,
    count: int,
    title: str | None = None,
) -> list[Thought]:
    """Sample `count` statements for each question, and score the choices under them."""
    asked = [ids for question in questions for ids in [prompts.introspection(question)] * count]
    samples = generator.sample(asked, sampling, title and f"{title}: statements", logprobs=False)
    texts = [prompts.statement(sample.content) for sample in samples]
    said = [texts[i * count : (i + 1) * count] for i in range(len(questions))]
    cases = [(q, text) for q, own in zip(questions, said, strict=True) for text in ["", *own]]
    scores = score_choices(
        generator.model, prompts, cases, generator.journal, title and f"{title}: choices"
    )
    parts = (scores[i * (count + 1) : (i + 1) * (count + 1)] for i in range(len(questions)))
    return [
        Thought(question, own, informed, bare)
        for question, own, (bare, *informed) in zip(questions, said, parts, strict=True)
    ]
