"""Three ways to ask a model which of two answers it takes for the better."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from refine_core.data.records import Answer
from refine_core.errors import InputError
from refine_core.generation.local import TokenGenerator
from refine_core.methods.hindsight.chains import VERDICTS, Chain, link, question
from refine_core.methods.hindsight.rows import Case
from refine_core.methods.hindsight.settings import Feedback
from refine_core.methods.hindsight.template import is_marked, marking
from refine_core.methods.hindsight.tokens import labelled, shortened
from refine_core.models.labels import IGNORED, Labelled, continued
from refine_core.models.loading import context_length
from refine_core.models.logprobs import label_logprobs, like_lengths, logits_of
from refine_core.stages.pairs import above

_SPARE_TOKENS = 2


def by_markers(better: tuple[float, float], worse: tuple[float, float]) -> float:
    """Each has its log-probabilities under the good and the bad marker."""
    return above(better[0] - better[1], worse[0] - worse[1])


@dataclass(frozen=True)
class _Pair:
    case: int
    prompt: str
    better: Answer
    worse: Answer


class Preferences:
    """Prompts are shortened only if the model could not read them."""

    def __init__(
        self, generator: TokenGenerator, cases: Sequence[Case], feedback: Feedback
    ) -> None:
        self._generator, self._feedback, self._cases = generator, feedback, len(cases)
        chat, limit = generator.chat, context_length(generator.model.config)
        self._served = feedback.good if is_marked(chat) else ""
        self._pairs: list[_Pair] = []
        self.shortened = self.left_out = 0
        with marking(chat, None):
            for number, case in enumerate(cases):
                for better, worse in case.pairs:
                    marked = [
                        link(m, a) for m in (feedback.good, feedback.bad) for a in (better, worse)
                    ]
                    every = [question(better, worse, False), *([each] for each in marked)]
                    tail = max(len(labelled(chat, "", own)[0]) for own in every) + _SPARE_TOKENS
                    if turns := shortened(chat, case.problem.prompt, limit - tail):
                        self._pairs.append(_Pair(number, chat.render(turns), better, worse))
                        self.shortened += turns != case.problem.prompt
                    else:
                        self.left_out += 1

    def scores(self, title: str) -> list[dict[str, float]]:
        """For each case, the mean over its pairs by metric."""
        good, bad = self._feedback.good, self._feedback.bad
        keys = dict.fromkeys(
            (pair.prompt, marker, answer)
            for pair in self._pairs
            for answer in (pair.better, pair.worse)
            for marker in (good, bad, self._served)
        )
        rows = [self._labelled(prompt, [link(marker, answer)]) for prompt, marker, answer in keys]
        model, journal = self._generator.model, self._generator.journal
        scored = label_logprobs(model, rows, title=f"{title}: answers scored", journal=journal)
        logprobs, margins = dict(zip(keys, scored, strict=True)), self._margins(title)
        found: list[list[dict[str, float]]] = [[] for _ in range(self._cases)]
        for pair, *orders in zip(self._pairs, margins[::2], margins[1::2], strict=True):
            answers = (pair.better, pair.worse)
            totals = [
                (sum(logprobs[pair.prompt, good, a]), sum(logprobs[pair.prompt, bad, a]))
                for a in answers
            ]
            means = [fmean(logprobs[pair.prompt, self._served, a]) for a in answers]
            found[pair.case].append(
                {
                    "preference_accuracy": by_markers(*totals),
                    "preference_accuracy_asked": fmean([above(orders[0], 0), above(0, orders[1])]),
                    "preference_accuracy_likelihood": above(*means),
                }
            )
        return [{n: fmean(x[n] for x in own) for n in own[0]} if own else {} for own in found]

    def _labelled(self, prompt: str, chain: Chain) -> Labelled:
        return labelled(self._generator.chat, prompt, chain)

    def _margins(self, title: str) -> list[float]:
        """By how much the first verdict is likelier, for each pair as given and swapped."""
        model, chat = self._generator.model, self._generator.chat
        (*opening, first), (*other, second) = map(chat.encode, VERDICTS)
        if opening != other:
            raise InputError("The tokenizer splits the letters A and B. Use another model.")
        rows = []
        for pair in self._pairs:
            for swapped in (False, True):
                ids, labels = self._labelled(
                    pair.prompt, question(pair.better, pair.worse, swapped)
                )
                rows.append(continued(ids[: labels.count(IGNORED)] + opening, [first]))

        @torch.no_grad()
        def compute(batch: list[int], advance: Callable[[float], None]) -> list[float]:
            logits_N2 = logits_of(model, [rows[i] for i in batch], [first, second])
            advance(len(batch))
            return (logits_N2[:, 0] - logits_N2[:, 1]).tolist()

        title = f"{title}: pairs compared"
        batches = like_lengths([ids for ids, _ in rows])
        return self._generator.journal.open([rows, second], title).work(batches, compute, title)
