"""Supervised fine-tuning, with the loss on each reply and its end token."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

from refine_core.config.training import Sft
from refine_core.context import Context, Summary
from refine_core.data.records import Conversation
from refine_core.data.sources import hold_out, prompt_of
from refine_core.generation.generator import Sampling
from refine_core.generation.local import LocalGenerator
from refine_core.models.labels import IGNORED
from refine_core.models.loading import ModelSpec, device
from refine_core.models.logprobs import in_fp32, label_logprobs
from refine_core.telemetry import meter
from refine_core.telemetry.progress import say
from refine_core.training.examples import Example, make_examples
from refine_core.training.history import Evaluation
from refine_core.training.loop import train_and_export
from refine_core.training.objective import Objective, Row
from refine_core.training.overrides import CpuSftTrainer
from refine_core.training.setup import Setup, data_order
from refine_core.training.steps import Step, StepTrainer
from refine_core.training.zero import whole_weights


def train_sft(
    context: Context[Any], spec: ModelSpec, conversations: Sequence[Conversation], settings: Sft
) -> Summary:
    """Train, and export to the stage's `model/`."""
    setup = Setup(context, spec, settings)
    seed, chat = context.job.seed, setup.chat
    every, too_long = make_examples(conversations, chat, settings, context.stage)
    examples, held = hold_out(every, settings.eval_size, seed, lambda e: prompt_of(e.source))
    if copies := len(every) - len(examples) - len(held):
        say(f"{context.stage}: {copies} more sequences are left out: their prompt is held out")
    setup.require_same(len(examples))
    steps = settings.steps_for(len(examples), settings.batch_size)
    order = _batches(examples, steps, settings.batch_size, seed)
    build = _seq2seq_trainer if spec.is_seq2seq else _causal_trainer
    trainer = build(setup, examples, order, steps)

    def evaluate() -> Evaluation:
        with whole_weights(trainer), spec.autocast():
            return _evaluate(setup, trainer.model, held)

    return {
        "sequences": len(examples),
        "held_out": len(held) + copies,
        **too_long,
        "tokens": sum(len(examples[row].ids) for row in order),
        **train_and_export(setup, trainer, evaluate if held else None),
    }


def _causal_trainer(setup: Setup, examples: Sequence[Example], order: list[int], steps: int) -> Any:
    arguments = setup.arguments(
        SFTConfig,
        steps,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
    )
    rows = Dataset.from_list([{"input_ids": e.ids, "labels": e.labels} for e in examples])
    trainer = (CpuSftTrainer if device().type == "cpu" else SFTTrainer)(
        model=setup.load_trainable(),
        args=arguments,
        train_dataset=rows.select(order),
        processing_class=setup.chat.tokenizer,
    )
    if setup.context.ranks.leads:
        lengths = [len(examples[row].ids) for row in order]
        trainer.add_callback(_TokenCounter(lengths, setup.settings.batch_size))
    return trainer


def _seq2seq_trainer(
    setup: Setup, examples: Sequence[Example], order: list[int], steps: int
) -> Any:
    """TRL's trainer takes no encoder-decoder model."""

    def prepare(step: int) -> Step:
        size = setup.settings.batch_size
        batch = (examples[row] for row in order[step * size : (step + 1) * size])
        return Step([[Row({"reply": (e.ids, e.labels)}) for e in batch]])

    return StepTrainer(setup, [1] * steps, prepare, lambda _: Objective({"reply": 1}), dropout=True)


class _TokenCounter(TrainerCallback):
    def __init__(self, lengths: Sequence[int], batch_size: int) -> None:
        self._lengths, self._size = lengths, batch_size

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        end = state.global_step * self._size
        meter.add("tokens_total", sum(self._lengths[end - self._size : end]), "trained")


def _batches(examples: Sequence[Example], steps: int, size: int, seed: int) -> list[int]:
    """Sort each step's rows by length, which leaves its gradient as it is and saves padding."""
    order = data_order(len(examples), steps * size, seed)
    return [
        row
        for start in range(0, len(order), size)
        for row in sorted(order[start : start + size], key=lambda row: len(examples[row].ids))
    ]


def _evaluate(setup: Setup, model: Any, held: Sequence[Example]) -> Evaluation:
    rank_group, shown = setup.rank_group, held[: setup.settings.eval_samples]
    with nullcontext() if setup.zero else in_fp32(model):
        rows = rank_group.split(partial(label_logprobs, model), [(e.ids, e.labels) for e in held])
    logprobs = [logprob for row in rows for logprob in row]
    problems = [example.source.last_question() for example in shown]
    longest = max((sum(label != IGNORED for label in e.labels) for e in shown), default=1)
    generator = LocalGenerator(
        model, setup.chat, setup.micro_batch, check_stop=rank_group.raise_if_stopping
    )
    sampling = Sampling(longest * 3 // 2, temperature=0, skip_refused=True)
    prompts = [problem.prompt for problem in problems]
    answers = rank_group.split(lambda part: generator.generate(part, sampling), prompts)
    samples = [
        {"id": p.id, "question": p.question, "response": answer.whole, "reference": p.solution}
        for p, answer in zip(problems, answers, strict=True)
        if not answer.refusal
    ]
    return Evaluation({"loss": -sum(logprobs) / len(logprobs)}, samples)
