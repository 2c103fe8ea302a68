"""Training steps of a tiny model on made-up rows, which are watched from the inside."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from eval.gpu_check.attention import counted_kernel
from eval.gpu_check.harness import Figures, require
from eval.gpu_check.models import TINY
from eval.gpu_check.waits import recorded_waits
from refine_core.config.dpo import Dpo
from refine_core.config.training import Grpo, Ppo
from refine_core.context import Context
from refine_core.data.records import Problem
from refine_core.generation.vllm import engine_settings
from refine_core.models.labels import IGNORED, Labelled, continued, label_count
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import label_logprobs, score_rows, total_logprobs
from refine_core.rollouts.sync.weights import named_weights, stream_weights
from refine_core.rollouts.teacher import LocalTeacher, Paired
from refine_core.rollouts.trajectory import ToolUsage, Trajectory
from refine_core.runs.jobs.loading import parse_job
from refine_core.storage.workspace import Workspace
from refine_core.training.algorithms import bradley_terry, distill, dpo, grpo, ppo, supervised
from refine_core.training.algorithms.base import Algorithm
from refine_core.training.setup import Setup
from refine_core.training.sources.base import Batch, BatchSource, Update, chunks
from refine_core.training.trainer import train_step

_PASS_ROWS = 4
_UPDATE_WAITS = 2
"""One for the gradient's norm, and one for all metrics."""
_RNG = random.Random(0)
ROWS = [
    continued([prompt] * 20, _RNG.choices(range(200), k=_RNG.randrange(66, 80)))
    for prompt in (1, 2)
    for _ in range(_PASS_ROWS)
]
"""Two passes, in each of which the rows share a prompt."""
_TOKENS = sum(map(label_count, ROWS))
_PAIRS = [*zip(ROWS, [*ROWS[1:], ROWS[0]], strict=True)]


class _Source(BatchSource[Any]):
    def __init__(self, rows: Callable[[], Sequence[Any]], counts: Mapping[str, int]) -> None:
        self._rows, self._counts = rows, counts

    def next_batch(self, step: int) -> Batch[Any]:
        return Batch([Update(chunks(self._rows(), _PASS_ROWS), self._counts)])


Training = tuple[Setup, BatchSource[Any], Algorithm[Any]]


def setup_in(folder: Path, classifies: bool = False, value_head: bool = False, **job: Any) -> Setup:
    model = folder / "model"
    values = {"name": "check", "method": "sft", "data": {"train": "builtin:arithmetic"}}
    values |= {"model": str(model if model.exists() else TINY.causal.save(model))}
    how = {"batch_size": len(ROWS), "per_device_train_batch_size": _PASS_ROWS}
    parsed: Any = parse_job(values | {"precision": "bf16", "sft": how} | job, "the GPU check")
    context = Context(parsed, Workspace.at(folder), "sft")
    setup = Setup(context, ModelSpec.of(parsed, parsed.model), parsed.sft, classifies)
    setup.prepare([1, 1], value_head=value_head)
    return setup


def _sft(folder: Path, **job: Any) -> Training:
    rows = [supervised.Row({supervised.REPLY: row}) for row in ROWS]
    algorithm = supervised.Supervised({supervised.REPLY: 1}, logs_entropy=True)
    return setup_in(folder, **job), _Source(lambda: rows, supervised.count_labels(rows)), algorithm


def _dpo(folder: Path) -> Training:
    rows = [dpo.Pair(dpo.Reply(a, -400), dpo.Reply(b, -400)) for a, b in _PAIRS]
    return setup_in(folder), _Source(lambda: rows, dpo.count_pairs(rows)), dpo.DpoLoss(Dpo())


def _reward_model(folder: Path) -> Training:
    rows = [bradley_terry.Pair({"input_ids": a}, {"input_ids": b}) for (a, _), (b, _) in _PAIRS]
    source = _Source(lambda: rows, {bradley_terry.PAIRS: len(rows)})
    return setup_in(folder, classifies=True), source, bradley_terry.BradleyTerry()


def _distill(folder: Path, is_exact: bool) -> Training:
    setup = setup_in(folder)
    rows = [Paired(row, row, _logprobs(row), logprobs=_logprobs(row)) for row in ROWS]
    divergence: distill.Divergence = distill.SampledDivergence(corrects_sampler=True)
    if is_exact:
        teacher = LocalTeacher(setup.chat, setup.spec)
        divergence = distill.ExactDivergence(teacher, setup.backend.frozen(teacher.load))
    source = _Source(lambda: rows, {"tokens": _TOKENS, "sampled_tokens": _TOKENS})
    return setup, source, distill.DistillLoss(divergence, logs_gap=True)


def _grpo(folder: Path, **settings: Any) -> Training:
    setup = setup_in(folder)

    @torch.no_grad()
    def rows() -> list[grpo.GrpoRow]:
        references = score_rows(setup.model, ROWS).logprobs.split([*map(label_count, ROWS)])
        return [
            grpo.GrpoRow(_trajectory(row), (-1.0) ** number, reference_T=reference_T)
            for number, (row, reference_T) in enumerate(zip(ROWS, references, strict=True))
        ]

    source = _Source(rows, {"completions": len(ROWS), "tokens": _TOKENS, "read_tokens": _TOKENS})
    return setup, source, grpo.GrpoLoss(Grpo(beta=0.1, **settings), corrects_sampler=True)


def _ppo(folder: Path) -> Training:
    setup, how = setup_in(folder, value_head=True), Ppo(min_completion_length=2)

    def rows() -> list[ppo.PpoRow]:
        estimates = [ppo.Estimates(*[_logprobs(row)] * 3) for row in ROWS]
        made, _ = ppo.experiences([*map(_trajectory, ROWS)], estimates, range(len(ROWS)), how)
        pairs = zip(ROWS, made, strict=True)
        return [ppo.PpoRow({ppo.SAMPLED: x, "lesson": x}, experience=own) for x, own in pairs]

    algorithm = ppo.PpoLoss(
        how, ppo.Policy.of(setup.model, how), supervised.Supervised({"lesson": 1})
    )
    return setup, _Source(rows, {ppo.SAMPLED: _TOKENS, "lesson": _TOKENS}), algorithm


def _logprobs(row: Labelled) -> list[float]:
    return [-5.5] * label_count(row)


def _trajectory(row: Labelled) -> Trajectory:
    sampled = row[0], [label != IGNORED for label in row[1]], _logprobs(row)
    problem, unused = Problem(0, "?", "!"), ToolUsage(0, 0, 0)
    return Trajectory(problem, *sampled, [], [0], (), "length", {}, 0.0, unused, None)


TRAININGS: dict[str, Callable[[Path], Training]] = {
    "SFT": _sft,
    "DPO": _dpo,
    "reward model": _reward_model,
    "distillation": lambda folder: _distill(folder, is_exact=True),
    "sampled distillation": lambda folder: _distill(folder, is_exact=False),
    "GRPO": _grpo,
    "GSPO": lambda folder: _grpo(folder, loss_type="gspo"),
    "RLOO": lambda folder: _grpo(folder, loss_type="rloo"),
    "PPO": _ppo,
}


def packed_sft(folder: Path) -> Figures:
    setup, source, algorithm = _sft(folder)
    shapes: list[tuple[int, ...]] = []
    setup.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, given: shapes.append(tuple(given[0].shape))
    )
    with counted_kernel() as kernel:
        train_step(0, setup, source, algorithm)
    distinct = [
        (1, len({tuple(ids[:end]) for ids, _ in rows for end in range(1, len(ids))}))
        for rows in chunks(ROWS, _PASS_ROWS)
    ]
    require(shapes == distinct, f"its passes read {shapes} tokens, where {distinct} differ")
    calls = kernel.call_count / (len(shapes) * setup.model.config.num_hidden_layers)
    require(calls == 1, f"a layer made {calls:g} variable-length calls in a pass")
    return {"share of tokens read": sum(n for _, n in shapes) / sum(len(ids) for ids, _ in ROWS)}


def update_waits(folder: Path) -> Figures:
    """An update has several passes, rows and layers, so a wait in any loop is one too many."""
    counts = []
    for name, make in TRAININGS.items():
        training = make(folder)
        train_step(0, *training)  # It makes the optimiser's state.
        with _at_most(_UPDATE_WAITS, f"an update of {name}") as waits:
            train_step(1, *training)
        counts.append(len(waits))
    return {"most waits in an update": max(counts)}


def scoring_waits(folder: Path) -> Figures:
    setup, policy = setup_in(folder, value_head=True), ppo.Policy(1, 2, [0])
    plain, counts = setup_in(folder).model, []
    scorings: dict[str, Callable[[], object]] = {
        "PPO's scoring": lambda: policy.score(setup.model, ROWS, _PASS_ROWS),
        "the scoring of tokens": lambda: label_logprobs(plain, ROWS),
        "the scoring of answers": lambda: total_logprobs(plain, chunks(ROWS, _PASS_ROWS)),
    }
    for name, score in scorings.items():
        with setup.inference(), _at_most(1, name) as waits:
            score()
        counts.append(len(waits))
    return {"most waits": max(counts)}


@contextmanager
def _at_most(allowed: int, work: str) -> Iterator[list[str]]:
    with recorded_waits() as waits:
        yield waits
    require(bool(waits), f"{work} has results, but no wait was seen")
    require(len(waits) <= allowed, f"{work} waits {len(waits)} times: {commonest(waits)}")


def commonest(waits: Sequence[str]) -> str:
    return ", ".join(f"{count} at {where}" for where, count in Counter(waits).most_common(4))


class _FusedWeights(TorchFunctionMode):
    """Counts the numbers that torch's fused AdamW kernel updates."""

    count = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "_fused_adamw_":
            self.count += sum(weight.numel() for weight in args[0])
        return func(*args, **kwargs or {})


@cache
def _stepped(folder: Path, backend: str) -> tuple[Setup, int]:
    """After a step of SFT, with the count of numbers that a fused kernel updated in it."""
    job = {"plain": {}, "fsdp": {"fsdp": True}}.get(backend, {"deepspeed": backend})
    setup, source, algorithm = _sft(folder, **job)
    with _FusedWeights() as fused:
        train_step(0, setup, source, algorithm)
    return setup, fused.count


def fused_optimizer(backend: str, folder: Path) -> Figures:
    setup, fused = _stepped(folder, backend)
    total = sum(setup.backend.gather(weight).numel() for weight in setup.model.parameters())
    require(fused >= total, f"a fused kernel updated {fused} of {total} numbers")
    return {"share fused": fused / total}


def sent_in_bf16(backend: str, folder: Path) -> Figures:
    """In the dtype that vLLM is started with, as the engines ask for them."""
    setup, _ = _stepped(folder, backend)
    dtype = getattr(torch, engine_settings(setup.spec)["dtype"])
    sent = dict(named_weights(stream_weights(setup.backend, dtype)))
    for name, weight in setup.model.named_parameters():
        if (trained := setup.backend.gather(weight)).ndim > 1:
            require(sent[name].dtype == torch.bfloat16, f"{name} is sent in {sent[name].dtype}")
            is_right = sent[name].cpu().equal(trained.cpu().bfloat16())
            require(is_right, f"{name} is not sent as it was trained")
    size, count = (sum(map(of, sent.values())) for of in (lambda x: x.nbytes, torch.numel))
    return {"bytes for each number": size / count}
