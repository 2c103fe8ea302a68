"""Every use of the trainers' private parts. Each has a test, and TRL's version is pinned."""

import atexit
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import TrainingArguments
from trl import GRPOTrainer, SFTTrainer
from trl.generation import vllm_generation
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer.utils import split_tensor_dict

from refine_core.config.ranks import free_port
from refine_core.errors import InputError
from refine_core.models.labels import FILLER, continued
from refine_core.models.loading import ModelSpec, device
from refine_core.models.logprobs import tensors, token_logprobs
from refine_core.models.value_head import VALUE_HEAD
from refine_core.training.history import LOGPROB_GAP, combined

A = TypeVar("A", bound=TrainingArguments)


def use_one_gpu(arguments: A) -> A:
    """A lone process would spread over all GPUs that it sees, and multiply the batch by them."""
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def save_trainer(trainer: Any, folder: Path) -> None:
    """Write this rank's part of what `train` resumes from.

    These are the steps of the trainer's own checkpoint, less its model card, and less the second
    copy of the weights that it makes under DeepSpeed.
    """
    if not trainer.is_deepspeed_enabled:
        trainer.save_model(str(folder))
    trainer._save_optimizer_and_scheduler(str(folder))
    trainer._save_rng_state(str(folder))
    if trainer.args.should_save:
        trainer.state.save_to_json(str(folder / "trainer_state.json"))


@contextmanager
def starting_vllm(spec: ModelSpec) -> Iterator[None]:
    """TRL would run a colocated engine in the dtype of the model's files, whatever `precision` is.

    On a CPU, vLLM refuses to start in sleep mode, though it takes the calls and ignores them.
    """

    def start(enable_sleep_mode: bool, **settings: Any) -> Any:
        from vllm import LLM

        sleeps = enable_sleep_mode and device().type == "cuda"
        llm = LLM(
            **settings, dtype=spec.dtype_name, enable_sleep_mode=sleeps, use_tqdm_on_load=False
        )
        atexit.register(stop_vllm, llm)
        return llm

    # TRL would take 29500 if it is free now, as would any other run that starts meanwhile.
    os.environ.setdefault("MASTER_PORT", str(free_port()))
    with patch.object(vllm_generation, "LLM", start, create=True):
        yield


def attach_vllm(trainer: Any, **settings: Any) -> None:
    """Give a trainer of our own what TRL's have for vLLM, which must not get the value head."""

    class PolicyOnly(VLLMGeneration):
        def _iter_named_params(self) -> Iterator[tuple[str, torch.Tensor]]:
            stock: Any = super()
            named = stock._iter_named_params()
            return (pair for pair in named if not pair[0].startswith(f"{VALUE_HEAD}."))

    trainer.eos_token_ids = trainer.model.generation_config.eos_token_id
    parts = (trainer.model, trainer.accelerator, trainer.processing_class)
    trainer.vllm_generation, trainer._last_loaded_step = PolicyOnly(*parts, **settings), -1
    client = getattr(trainer.vllm_generation, "vllm_client", None)
    if client and client.get_server_info()["model_config"]["logprobs_mode"] != "processed_logprobs":
        raise InputError(
            "The vLLM server reports other probabilities than it samples by. "
            "Start it with --logprobs-mode processed_logprobs."
        )


def send_weights(trainer: Any) -> None:
    """Give vLLM this step's weights. TRL does so before a rollout, but not for our evaluation."""
    generation = trainer.vllm_generation
    is_asleep = generation.mode == "colocate" and generation._llm_weights_sleeping
    if is_asleep or trainer._last_loaded_step != trainer.state.global_step:
        generation.sync_weights()
        trainer._last_loaded_step = trainer.state.global_step


@contextmanager
def awake_engine(trainer: Any) -> Iterator[Any]:
    """The colocated engine, after `send_weights`. In sleep mode it then drops weights and cache."""
    generation = trainer.vllm_generation
    if generation.enable_sleep_mode:
        generation.llm.wake_up(tags=["kv_cache"])
    yield generation.llm.llm_engine
    if generation.enable_sleep_mode:
        generation.llm.sleep(level=2)
        generation._llm_weights_sleeping = True


def stop_vllm(llm: Any) -> None:
    """For the exit, when the stage's outcome is safe. This also destroys torch's process groups."""
    if llm.llm_engine.is_sleeping():  # On CUDA, vLLM would free its memory a second time.
        llm.wake_up()
    llm.llm_engine.engine_core.shutdown()


@contextmanager
def without_step_hook(engine: Any) -> Iterator[None]:
    """TRL takes off all of ZeRO-3's hooks but this one, in which the ranks compare their passes.

    A rank with nothing to sample would leave the others waiting there.
    """
    offload = engine.optimizer.parameter_offload
    hook = offload.module._forward_pre_hooks.pop(offload.fwd_pre_hook.id)
    try:
        yield
    finally:
        offload.fwd_pre_hook = offload.module.register_forward_pre_hook(hook)


class CpuSftTrainer(SFTTrainer):
    """TRL's loss, from packed rows and the logits of labelled positions only.

    Without Triton, TRL's fused output layer also computes prompts and padding, and computes all
    logits a second time for the backward pass.
    """

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.aux_loss_enabled or return_outputs:
            stock: Any = super()
            return stock.compute_loss(model, inputs, return_outputs, num_items_in_batch)
        logprobs_N, is_likeliest_N = token_logprobs(model, inputs["input_ids"], inputs["labels"])
        right = self.accelerator.gather(is_likeliest_N.sum()).sum()
        # TRL logs the mean over the step's passes, which this makes the share of all its tokens.
        share = right * self.current_gradient_accumulation_steps / num_items_in_batch
        self._metrics["train"]["mean_token_accuracy"].append(share.item())
        # The count covers all ranks, whose gradients are then averaged.
        return -logprobs_N.sum() * self.accelerator.num_processes / num_items_in_batch


class GrpoTrainer(GRPOTrainer):
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL would log the mean of the passes' extremes."""
        for name, values in self._metrics["train"].items():
            if known := [value for value in values if not math.isnan(value)]:
                values[:] = [combined(name, known)]
        super().log(logs, start_time)


class PackedGrpoTrainer(GrpoTrainer):
    """TRL's loss, from the least computing that gives it. Each rank makes the same passes, whatever
    its rows hold. `rollout_func` must say which rows are `tied` with all of their group."""

    args: Any
    _buffered_inputs: Any
    _known: tuple[Tensor, Tensor, None] | None = None

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """TRL would shuffle the rows, and so part those that share a prompt."""
        passes, iterations = self.args.steps_per_generation, self.num_iterations
        if self._step % (passes * iterations) == 0:
            self.num_iterations = 1  # Else TRL makes a pass for what the first iteration will find.
            try:
                scored = self._generate_and_score_completions(generation_batch)
            finally:
                self.num_iterations = iterations
            # The rounding of a tied group's mean leaves an advantage, which Adam would blow up.
            scored["advantages"][[row["tied"] for row in generation_batch]] = 0
            self._buffered_inputs = split_tensor_dict(scored, passes)
        return self._buffered_inputs[self._step % passes]

    def _compute_loss(self, model: Any, inputs: Any) -> Any:
        """Without a KL term, a row with no advantage has no loss, and is not read."""
        sampled_BT, ids_BT = inputs["sampling_per_token_logps"], inputs["completion_ids"]
        teaches_B1 = inputs["advantages"][:, None].ne(0) | bool(self.beta)
        read_BT = inputs["completion_mask"] * teaches_B1
        logprobs_BT = self._logprobs(
            model,
            torch.cat([inputs["prompt_ids"], ids_BT], 1),
            torch.cat([inputs["prompt_mask"], read_BT], 1),
            ids_BT.shape[1],
        )
        # The first iteration still has the weights that sampled, and `inputs` lasts for the others.
        old_BT = inputs.setdefault("old_per_token_logps", logprobs_BT.detach())
        # TRL takes NaN for a token that needs no correction.
        compared_BT = sampled_BT.where(read_BT.bool(), torch.nan)
        self._known = logprobs_BT, -sampled_BT.nan_to_num(), None
        try:
            stock: Any = super()
            loss = stock._compute_loss(model, inputs | {"sampling_per_token_logps": compared_BT})
        finally:
            self._known = None
        if self.use_vllm:
            self._correct_gap((old_BT - compared_BT).abs())
        return loss

    def _correct_gap(self, gaps_BT: Tensor) -> None:
        """TRL has logged a gap of 0 for each rank that read no row."""
        own = torch.stack([gaps_BT.nansum(), gaps_BT.isfinite().sum()])
        total, count = self.accelerator.reduce(own, reduction="sum").tolist()
        logged = self._metrics["train"]
        logged[f"{LOGPROB_GAP}/mean"][-1] = total / count if count else math.nan
        if not count:
            logged[f"{LOGPROB_GAP}/max"][-1] = math.nan

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        ids_BT: Tensor,
        mask_BT: Tensor,
        width: int,
        batch_size: Any = None,
        **_: Any,
    ) -> Any:
        if self._known:
            return self._known
        parts = zip(*(x.split(batch_size or len(x)) for x in (ids_BT, mask_BT)), strict=True)
        return (
            torch.cat([self._logprobs(model, ids, mask, width) for ids, mask in parts]),
            None,
            None,
        )

    def _logprobs(self, model: Any, ids_BT: Tensor, mask_BT: Tensor, width: int) -> Tensor:
        """Of the last `width` tokens, with 0 where they are masked."""
        rows = [
            continued([*compress(ids[:-width], kept)], [*compress(ids[-width:], kept[-width:])])
            for ids, kept in zip(ids_BT.tolist(), mask_BT.tolist(), strict=True)
            if any(kept[-width:])
        ]
        with self.accelerator.autocast():
            given = tensors(rows or [FILLER], ids_BT.device)
            logprobs_N, _ = token_logprobs(model, *given, self.temperature)
        wanted_BT = mask_BT[:, -width:].bool()
        return logprobs_N.new_zeros(wanted_BT.shape).masked_scatter(wanted_BT, logprobs_N)
