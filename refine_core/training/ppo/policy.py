"""The distribution that PPO samples from, and scores by.

Shapes: N = completion tokens, V = vocabulary.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from refine_core.config.training import Ppo
from refine_core.models.labels import IGNORED, Labelled, label_count
from refine_core.models.logprobs import labelled_output, tensors


@dataclass(frozen=True)
class Policy:
    """A model's logits at one temperature, with no end token before `min_tokens`."""

    temperature: float
    min_tokens: int
    ends: Sequence[int]

    @classmethod
    def of(cls, model: Any, how: Ppo) -> Self:
        return cls(how.temperature, how.min_completion_length, model.generation_config.eos_token_id)

    def logprobs(self, logits_NV: Tensor, rows: Sequence[Labelled]) -> Tensor:
        replies = [[label for label in labels if label != IGNORED] for _, labels in rows]
        targets_N = torch.tensor([t for reply in replies for t in reply], device=logits_NV.device)
        logits_NV = logits_NV.float() / self.temperature
        if self.min_tokens:
            places = enumerate(place for reply in replies for place in range(len(reply)))
            early = [[token] for token, place in places if place < self.min_tokens]
            logits_NV[torch.tensor(early), torch.tensor(self.ends)] = -torch.inf
        return -torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="none")

    @torch.no_grad()
    def score(
        self, model: Any, rows: Sequence[Labelled], at_once: int
    ) -> list[tuple[list[float], list[float]]]:
        """Return each row's log-probabilities and, if the model has a head, its values."""
        order, found = sorted(range(len(rows)), key=lambda i: len(rows[i][0])), {}
        for batch in (order[start : start + at_once] for start in range(0, len(rows), at_once)):
            part = [rows[i] for i in batch]
            output = labelled_output(model, *tensors(part, model.device))
            logprobs = self.logprobs(output.logits[0], part).tolist()
            values = output.value[0].tolist() if hasattr(output, "value") else []
            end = 0
            for i in batch:
                start, end = end, end + label_count(rows[i])
                found[i] = logprobs[start:end], values[start:end]
        return [found[i] for i in range(len(rows))]
