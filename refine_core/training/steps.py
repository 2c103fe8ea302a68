"""The transformers trainer, for steps that are made as it goes and may hold several updates."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from refine_core.models.value_head import add_value_head
from refine_core.telemetry import meter
from refine_core.training.objective import Objective, Row, count_labels
from refine_core.training.setup import Setup


@dataclass(frozen=True)
class Step:
    updates: Sequence[Sequence[Row]]
    """Each has the rows of all ranks."""
    figures: Mapping[str, float | None] = field(default_factory=dict)


class StepTrainer(Trainer):
    """`updates` has each step's count of them. All ranks call `prepare` with a step's number,
    from 0, and get the same rows. So what is trained does not depend on the ranks."""

    def __init__(
        self,
        setup: Setup,
        updates: Sequence[int],
        prepare: Callable[[int], Step],
        objective_for: Callable[[Any], Objective],
        dropout: bool = False,
    ) -> None:
        settings, self.ends = setup.settings, list(accumulate(updates))
        # Sharded as it loads, T5's output layer would be taken for a copy of its embeddings.
        model = setup.load_trainable() if setup.spec.is_seq2seq else None
        warmup = settings.warmup_steps
        arguments = setup.arguments(
            TrainingArguments,
            self.ends[-1],
            warmup_steps=warmup if warmup < 1 else sum(updates[: int(warmup)]),
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
        )
        model = setup.load_trainable() if model is None else model
        if not dropout:
            _turn_off_dropout(model)
        if (objective := objective_for(model)).ppo:
            add_value_head(model)
        super().__init__(
            model,
            arguments,
            data_collator=lambda numbers: {"number": numbers[0]},
            train_dataset=range(self.ends[-1] * settings.update_size),
            processing_class=setup.chat.tokenizer,
        )
        self.loss_is_scaled_for_ga = True
        self._setup, self._prepare = setup, prepare
        self._objective: Objective = objective
        self._prepared, self._step = -1, Step([])
        self._figures: dict[str, Any] = defaultdict(float)

    @property
    def steps_done(self) -> int:
        return bisect_right(self.ends, self.state.global_step)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._prepared != self.steps_done:
            model.eval()
            self._step = Step([])  # Frees the last one's rows.
            self._step, self._prepared = self._prepare(self.steps_done), self.steps_done
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        setup = self._setup
        update = self._step.updates[self.state.global_step - self.ends[self._prepared]]
        first = inputs["number"] % len(update)
        rows = sorted(update, key=lambda row: row.tokens)[first : first + setup.micro_batch]
        meter.add("tokens_total", sum(row.tokens for row in rows), "trained")
        with setup.spec.autocast():
            loss, figures = self._objective(model, rows, count_labels(update), self.args.device)
        for name, value in figures.items():
            self._figures[name] += value
        return loss * setup.rank_group.ranks.count  # The ranks' gradients are averaged.

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            ranks = self._setup.rank_group.gather({k: float(v) for k, v in self._figures.items()})
            names = sorted({name for own in ranks for name in own})
            logs |= {name: sum(own.get(name, 0) for own in ranks) for name in names}
            logs |= self._step.figures
            self._figures.clear()
        super().log(logs, start_time)


def _turn_off_dropout(model: Any) -> None:
    """Activation checkpointing needs training mode, and attention keeps its rate as a number."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if name.endswith(("dropout", "layerdrop")) and isinstance(value, float):
                setattr(module, name, 0.0)
