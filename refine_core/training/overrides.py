"""Every use of the trainers' private parts. Each has a test, and TRL's version is pinned."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments
from trl import SFTTrainer
from trl.generation.vllm_generation import VLLMGeneration

from refine_core.errors import InputError
from refine_core.inference.chat import IGNORED
from refine_core.inference.scoring import labelled_logits
from refine_core.training.value_head import VALUE_HEAD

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


def attach_vllm(trainer: Any, **settings: Any) -> None:
    """Give a trainer of our own what TRL's have for vLLM, which must not get the value head."""

    class PolicyOnly(VLLMGeneration):
        def _iter_named_params(self) -> Iterator[tuple[str, torch.Tensor]]:
            stock: Any = super()
            named = stock._iter_named_params()
            return (pair for pair in named if not pair[0].startswith(f"{VALUE_HEAD}."))

    trainer.eos_token_ids = ends = trainer.model.generation_config.eos_token_id
    settings["generation_kwargs"]["stop_token_ids"] = ends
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
    if trainer._last_loaded_step != trainer.state.global_step:
        trainer.vllm_generation.sync_weights()
        trainer._last_loaded_step = trainer.state.global_step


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
    """TRL's loss, from the logits of labelled positions only.

    Without Triton, TRL's fused output layer also computes prompts and padding, and computes all
    logits a second time for the backward pass.
    """

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.aux_loss_enabled or return_outputs:
            stock: Any = super()
            return stock.compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels_BT = inputs["labels"]
        targets_N = labels_BT[:, 1:][labels_BT[:, 1:] != IGNORED]
        logits_NV = labelled_logits(model, inputs["input_ids"], labels_BT).float()
        loss = torch.nn.functional.cross_entropy(logits_NV, targets_N, reduction="sum")
        right = self.accelerator.gather((logits_NV.argmax(dim=1) == targets_N).sum()).sum()
        # TRL logs the mean over the step's passes, which this makes the share of all its tokens.
        share = right * self.current_gradient_accumulation_steps / num_items_in_batch
        self._metrics["train"]["mean_token_accuracy"].append(share.item())
        # The count covers all ranks, whose gradients are then averaged.
        return loss * self.accelerator.num_processes / num_items_in_batch
