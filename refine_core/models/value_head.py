"""PPO's critic: one linear layer on the state from which the model predicts each token."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

VALUE_HEAD = "value_head"


class Valued(NamedTuple):
    logits: Tensor
    cache: Any
    value: Tensor
    """One for each position that has logits."""


def add_value_head(model: Any) -> None:
    """The model then returns `Valued`, so that a backend sees the head as part of it."""
    output_layer = model.get_output_embeddings()
    head = torch.nn.Linear(output_layer.in_features, 1, device=model.device)
    for weight in head.parameters():
        torch.nn.init.zeros_(weight)
    model.add_module(VALUE_HEAD, head)
    states: list[Tensor] = []
    # The first T5 shrinks its states before the output layer, which would slow the head as much.
    is_shrunk = getattr(model.config, "scale_decoder_outputs", False)
    scale = output_layer.in_features**0.5 if is_shrunk else 1

    def with_value(_: Any, __: Any, output: Any) -> Valued:
        with torch.autocast(output.logits.device.type, enabled=False):
            value = head(scale * states.pop().to(head.weight.dtype))[..., 0]
        return Valued(output.logits, output.cache, value.float())

    output_layer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    model.register_forward_hook(with_value)
