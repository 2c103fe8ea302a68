"""Every part of TRL that we replace. Each has a parity test, and TRL's version is pinned."""

from typing import Any

import torch
from trl import SFTTrainer

from refine_core.inference.chat import IGNORED
from refine_core.inference.scoring import labelled_logits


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
        accuracy = (logits_NV.argmax(dim=1) == targets_N).float().mean().item()
        self._metrics["train"]["mean_token_accuracy"].append(accuracy)
        # The count covers all ranks, whose gradients are then averaged.
        return loss * self.accelerator.num_processes / num_items_in_batch
