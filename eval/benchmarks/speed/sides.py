"""One side's step, in a process of its own: ours, or stock TRL's."""

import resource
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback

from eval.benchmarks.speed.cases import Case, alternating
from eval.benchmarks.speed.processes import serve
from eval.benchmarks.speed.trainers import our_stage, trl_parts, trl_settings

_LEARNING_RATE = 1e-6
_PPO_EPOCHS = 2


class Watch(TrainerCallback):
    """Times the steps, which start with the optimiser's state in memory as any later step does."""

    def __init__(self) -> None:
        self.seconds: Any = Counter()
        self.rows: list[tuple[tuple[int, ...], int]] = []
        """Each one's prompt, and the length of its answer."""
        self.weights = (0, 0)
        self._since = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.warm_up(kwargs["model"], kwargs["optimizer"])

    def warm_up(self, model: Any, optimizer: Any) -> None:
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        optimizer.zero_grad()
        output = model.get_output_embeddings().weight.numel()
        self.weights = (model.base_model.num_parameters(exclude_embeddings=True), output)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._lap()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._lap("update")

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._lap("optimiser")

    @contextmanager
    def sampling(self, owner: Any, name: str, rows_of: Any) -> Iterator[None]:
        sample = getattr(owner, name)

        def timed(*given: Any, **named: Any) -> Any:
            self._lap("update")
            found = sample(*given, **named)
            self._lap("sample")
            self.rows += [(tuple(prompt), len(ids)) for prompt, ids in rows_of(given, found)]
            return found

        with patch.object(owner, name, timed):
            yield

    def note_labelled(self, rows: Iterable[tuple[list[int], list[int]]]) -> None:
        for ids, labels in rows:
            is_labelled = [label != -100 for label in labels]
            self.rows.append((tuple(ids[: is_labelled.index(True)]), sum(is_labelled)))

    @contextmanager
    def reference_pass(self, steps: int) -> Iterator[None]:
        """Each step is charged with all of it, as it would be if no pair came a second time."""
        from refine_core.stages import dpo

        score = vars(dpo)["total_logprobs"]

        def timed(*given: Any) -> Any:
            self._lap()
            found = score(*given)
            self._lap("update", steps)
            return found

        with patch.object(dpo, "total_logprobs", timed):
            yield

    @contextmanager
    def our_steps(self, method: str) -> Iterator[None]:
        """The same laps as the callbacks take of TRL's."""
        from refine_core.training import trainer

        train_step = trainer.train_step

        def timed(step: int, setup: Any, source: Any, algorithm: Any) -> Any:
            if not step:
                optimizer = setup.backend.optimizer
                self.warm_up(setup.model, optimizer)
                optimizer.register_step_pre_hook(self.on_pre_optimizer_step)
                optimizer.register_step_post_hook(self.on_step_end)
            if method == "sft":
                self.note_labelled(row.targets["reply"] for row in source.rows_of(step)[0])
            if method == "dpo":
                self.note_labelled(own.rows[n] for own, *pair in source.batches[step] for n in pair)
            self._lap()
            metrics = train_step(step, setup, source, algorithm)
            self._lap("optimiser")
            return metrics

        with patch.multiple(trainer, train_step=timed, export_model=lambda *_: None):
            yield

    def _lap(self, phase: str | None = None, times: int = 1) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        before, self._since = self._since, time.perf_counter()
        if phase:
            self.seconds[phase] += times * (self._since - before)


def run_ours(case: Case, order: Any, folder: str, watch: Watch) -> None:
    from refine_core.data.records import Answer, Conversation, Preference, Problem
    from refine_core.generation.generator import Sampling
    from refine_core.generation.local import LocalGenerator
    from refine_core.rollouts.rewards import WeightedRewards
    from refine_core.stages import grpo
    from refine_core.stages.dpo import train_dpo
    from refine_core.stages.ppo import train_ppo
    from refine_core.stages.sft import train_sft
    from refine_core.training.sources import online

    how = {"batch_size": case.rows, "max_steps": order["steps"], "eval_size": 0}
    how |= {"learning_rate": _LEARNING_RATE}
    least = 0 if case.ends else case.new_tokens
    if case.method not in ("sft", "dpo"):
        how |= {"max_completion_length": case.new_tokens}
        how |= {"rewards": f"{alternating.__module__}:alternating"}
        how |= {"num_generations": case.samples} if case.method == "grpo" else {}
    if case.method == "ppo":
        how |= {"num_ppo_epochs": _PPO_EPOCHS, "min_completion_length": least - 1}
    context, spec, settings = our_stage(case.method, order, folder, how)
    given, pairs = (context, spec), [*enumerate(order["exchanges"])]

    def with_least(*given: Any, **named: Any) -> Sampling:
        named |= {"min_tokens": least} if case.method == "grpo" else {}
        return Sampling(*given, **named)

    with (
        watch.our_steps(case.method),
        watch.reference_pass(order["steps"]),
        patch.object(online, "Sampling", with_least),
        watch.sampling(
            LocalGenerator, "sample", lambda a, b: zip(a[1], (s.ids for s in b), strict=True)
        ),
    ):
        if case.method == "sft":
            train_sft(*given, [Conversation(i, (*_turns(*pair),)) for i, pair in pairs], settings)
            return
        if case.method == "dpo":
            records = [
                Preference(i, (_turns(question, "")[0],), (*map(Answer, answers, (0, 1)),))
                for i, (question, *answers) in pairs
            ]
            train_dpo(*given, records, settings)
            return
        train: Any = grpo.train_grpo if case.method == "grpo" else train_ppo
        problems = [Problem(i, question, None) for i, (question, _) in pairs]
        train(*given, problems, WeightedRewards(settings.rewards), settings)


def run_padded(case: Case, order: Any, folder: str, watch: Watch) -> None:
    """TRL has no PPO, so its baseline is our own as it runs for a model that cannot be packed."""
    with patch("refine_core.models.fast.packing._misfit", lambda _: "it is the baseline"):
        run_ours(case, order, folder, watch)


def run_trl(case: Case, order: Any, folder: str, watch: Watch) -> None:
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    how: dict[str, Any] = {"max_steps": order["steps"], "learning_rate": _LEARNING_RATE}
    how |= {"per_device_train_batch_size": min(case.rows, 4)}
    how = trl_settings(order, folder, how, case.rows)
    turns = [_turns(question, answer) for question, answer, *_ in order["exchanges"]]
    parts = trl_parts(order["model"])
    if case.method == "dpo":
        # As text, an answer ends with the end token. As a turn, it would get a line end as well.
        render = partial(parts["processing_class"].apply_chat_template, tokenize=False)
        prompts = [render([question], add_generation_prompt=True) for question, _ in turns]
        pairs = [
            {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            for prompt, (_, chosen, rejected) in zip(prompts, order["exchanges"], strict=True)
        ]
        # The rows are one step. As on our side, pairs of like length share a pass.
        encode, sides = parts["processing_class"].encode, ("chosen", "rejected")
        pairs.sort(key=lambda pair: max(len(encode(pair["prompt"] + pair[x])) for x in sides))
        how.setdefault("train_sampling_strategy", "sequential")
        rows = Dataset.from_list(pairs)
        DPOTrainer(args=DPOConfig(**how), train_dataset=rows, **parts).train()
        return
    if case.method == "sft":
        rows = Dataset.from_list([{"prompt": [q], "completion": [a]} for q, a in turns])
        how.setdefault("train_sampling_strategy", "group_by_length")
        SFTTrainer(args=SFTConfig(**how), train_dataset=rows, **parts).train()
        return
    how |= {"num_generations": case.samples, "max_completion_length": case.new_tokens}
    how["generation_kwargs"] = {} if case.ends else {"min_new_tokens": case.new_tokens}
    parts |= {"train_dataset": Dataset.from_list([{"prompt": [q]} for q, _ in turns])}
    with watch.sampling(GRPOTrainer, "_generate", lambda _, b: zip(b[0], b[1], strict=True)):
        GRPOTrainer(args=GRPOConfig(**how), reward_funcs=alternating, **parts).train()


def _turns(question: str, solution: str) -> list[Any]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": solution}]


def least_operations(case: Case, order: Any, watch: Watch) -> float:
    """Of the products with the weights, if each prompt is read once. Attention is not counted."""
    rows, steps = watch.rows, order["steps"]
    starts = {prompt[:end] for prompt, _ in rows for end in range(1, len(prompt))}
    (body, output), written = watch.weights, sum(length for _, length in rows) / steps
    # A backward pass costs two forward ones. PPO samples, and it and DPO ask a reference.
    passes = {"sft": 3, "grpo": 4, "dpo": 4, "ppo": 2 + 3 * _PPO_EPOCHS}[case.method]
    return float(2 * passes * (body * (len(starts) + written) + output * written))


def peak_rate(precision: str) -> float:
    """Operations a second, in the fastest of some large products."""
    device, size = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 1536)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    left, right, times = *torch.randn(2, size, size, device=device).to(dtype), []
    for _ in range(10):
        started = time.perf_counter()
        (left @ right)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def measure(order: Any) -> dict[str, Any]:
    case, watch = Case(**order["case"]), Watch()
    train, training_step = Trainer.train, Trainer.training_step

    def watched(trainer: Any, *given: Any) -> Any:
        trainer.add_callback(watch)
        return train(trainer, *given)

    def counted(trainer: Any, model: Any, inputs: Any, *rest: Any) -> Any:
        if case.method in ("sft", "dpo"):
            ids = inputs["input_ids"]
            labels = inputs.get("labels")
            labels = ids.where(inputs["completion_mask"] > 0, -100) if labels is None else labels
            watch.note_labelled(zip(ids.tolist(), labels.tolist(), strict=True))
        return training_step(trainer, model, inputs, *rest)

    with (
        TemporaryDirectory() as folder,
        patch.multiple(Trainer, train=watched, training_step=counted),
    ):
        run = {"ours": run_ours, "padded": run_padded, "trl": run_trl}[order["side"]]
        run(case, order, folder, watch)
    if on_gpu := torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "phases": {name: seconds / order["steps"] for name, seconds in watch.seconds.items()},
        "gb": peak / 1e9,
        "tokens": sum(length for _, length in watch.rows) // order["steps"],
        "operations": least_operations(case, order, watch),
        "rate": peak_rate(order["precision"]),
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"{torch.get_num_threads()} CPU cores",
    }


if __name__ == "__main__":
    serve(measure)
