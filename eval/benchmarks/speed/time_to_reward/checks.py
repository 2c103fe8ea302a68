"""The held-out checks of either side's model, and the clock that leaves them out."""

import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from eval.benchmarks.speed.processes import show_progress
from eval.benchmarks.speed.time_to_reward.task import Task, are_right


class GreedyAccuracy:
    """It copies the weights into a model of its own, and so runs neither side's sampler."""

    def __init__(self, task: Task, order: Any) -> None:
        dtype = torch.bfloat16 if order["precision"] == "bf16" else torch.float32
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model: Any = AutoModelForCausalLM.from_pretrained(order["model"], dtype=dtype)
        self._model.to(device)
        tokenizer: Any = AutoTokenizer.from_pretrained(order["model"], padding_side="left")
        self._tokenizer = tokenizer
        self._problems, self._new_tokens = task.held_out_problems(order["seed"]), task.new_tokens
        prompts = [problem.prompt for problem in self._problems]
        self._inputs = tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
        ).to(device)

    def __call__(self, trained: Any) -> float:
        self._model.load_state_dict(trained.state_dict())
        how = {"max_new_tokens": self._new_tokens, "pad_token_id": self._tokenizer.pad_token_id}
        ids = self._model.generate(**self._inputs, **how, do_sample=False)
        written = ids[:, self._inputs["input_ids"].shape[1] :]
        texts = self._tokenizer.batch_decode(written, skip_special_tokens=True)
        questions, golds = zip(*((p.question, p.gold) for p in self._problems), strict=True)
        return sum(are_right(questions, golds, texts)) / len(texts)


class Finished(Exception):
    """Ends a training at the target, or at its last step."""


class Checks:
    """Counts all time from the start of the first step, but for that of the checks."""

    def __init__(self, task: Task, last_step: int, accuracy: Callable[[Any], float]) -> None:
        self._task, self._last_step, self._accuracy = task, last_step, accuracy
        self._accuracies: list[float] = []
        self._steps, self._seconds, self._since = 0, 0.0, 0.0

    def before_step(self) -> None:
        if not self._steps:
            self._since = _now()

    def after_step(self, model: Any) -> None:
        self._steps += 1
        if self._steps % self._task.check_every == 0:
            self._seconds += _now() - self._since
            self._accuracies.append(accuracy := self._accuracy(model))
            show_progress(f"step {self._steps}: {accuracy:.3f} after {self._seconds:.1f} s")
            self._since = _now()
        if self._has_reached() or self._steps >= self._last_step:
            raise Finished

    def findings(self) -> dict[str, Any]:
        """A run that missed the target has no steps and no seconds to it."""
        reached = self._has_reached()
        return {
            "reached": reached,
            "steps": self._steps if reached else None,
            "seconds": round(self._seconds, 3) if reached else None,
            "stopped_at_step": self._steps,
            "accuracies": self._accuracies,
        }

    def _has_reached(self) -> bool:
        return bool(self._accuracies) and self._accuracies[-1] >= self._task.target


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
