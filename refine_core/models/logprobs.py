"""The probability that a model gives to text that it did not write.

Shapes: B = rows, T = positions, N = labelled tokens, V = vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from refine_core.models.fast.chunked_logprobs import picking
from refine_core.models.fast.layers import computed_by, for_training, is_plain
from refine_core.models.fast.packing import Pack, can_pack
from refine_core.models.fast.stepping import start_token
from refine_core.models.labels import IGNORED, Labelled
from refine_core.storage.journal import UNKEPT, Journal

_BATCH_TOKENS = 2048


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Compute as the model's export will. Frozen bf16 blocks are widened one at a time."""
    narrow = {p: p.data for p in model.parameters() if p.dtype in (torch.bfloat16, torch.float16)}
    lists = (x for x in model.modules() if isinstance(x, torch.nn.ModuleList))
    # A list within a block is part of that block.
    blocks = [block for own in lists for block in own]
    inner = {part for block in blocks for part in block.modules() if part is not block}

    def hold(weights: Iterable[Any], is_wide: bool) -> None:
        for weight in narrow.keys() & weights:
            weight.data = narrow[weight].float() if is_wide else narrow[weight]

    with ExitStack() as stack:
        if wrapped := vars(model).pop("forward", None):  # A trainer's, which turns autocast on.
            stack.callback(setattr, model, "forward", wrapped)
        stack.callback(hold, narrow, False)
        hold(narrow.keys() - {p for block in blocks for p in block.parameters()}, True)
        for block in set(blocks) - inner:
            own = [*block.parameters()]
            stack.enter_context(block.register_forward_pre_hook(lambda *_, x=own: hold(x, True)))
            stack.enter_context(block.register_forward_hook(lambda *_, x=own: hold(x, False)))
        with torch.autocast(model.device.type, enabled=False):
            yield


def labelled_output(model: Any, ids_BT: Tensor, labels_BT: Tensor, mask: Any = None) -> Any:
    """Run the model on rows that are padded on the right, and keep what predicts each label.

    Only those positions reach the output layer, in row order, as one sequence. A causal model needs
    no mask, since no label follows padding. An encoder reads what comes before the first label.
    A `mask` takes the place of the one that a causal model would make itself.
    """
    inner = _unwrapped(model)
    inputs: dict[str, Any] = {"input_ids": ids_BT, "use_cache": False}
    inputs |= {} if mask is None else {"attention_mask": mask}
    wanted_BT = torch.nn.functional.pad(labels_BT[:, 1:] != IGNORED, (0, 1))
    if inner.config.is_encoder_decoder:
        parts, wanted_BT = _split(ids_BT, labels_BT != IGNORED, start_token(inner))
        inputs |= parts
    if mask is None and can_pack(inner) and wanted_BT.any():
        inputs, places_N = _packed(ids_BT, wanted_BT)
    else:
        places_N = wanted_BT.flatten().nonzero()[:, 0]

    def keep(_: Any, given: tuple[Tensor]) -> Tensor:
        # Rows may share a place. Unlike indexing, this adds their gradients in a fixed order.
        return torch.nn.functional.embedding(places_N[None], given[0].flatten(0, 1))

    last = inner.get_output_embeddings()
    with last.register_forward_pre_hook(keep, prepend=True), for_training(inner):
        return model(**inputs)


def _unwrapped(model: Any) -> Any:
    """DDP and DeepSpeed wrap the model."""
    return getattr(model, "module", model)


def _packed(ids_BT: Tensor, wanted_BT: Tensor) -> tuple[dict[str, Any], Tensor]:
    """A row is read only as far as its last wanted position."""
    wanted = [[t for t, is_wanted in enumerate(row) if is_wanted] for row in wanted_BT.tolist()]
    rows = [
        ids[: max(own, default=-1) + 1] for ids, own in zip(ids_BT.tolist(), wanted, strict=True)
    ]
    pack = Pack(rows, ids_BT.device)
    places = [row[t] for row, own in zip(pack.places, wanted, strict=True) for t in own]
    return pack.inputs(), ids_BT.new_tensor(places)


def token_logprobs(
    model: Any, ids_BT: Tensor, labels_BT: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability in row order, and whether no token is likelier."""
    inner, targets_N = _unwrapped(model), labels_BT[:, 1:][labels_BT[:, 1:] != IGNORED]
    layer = inner.get_output_embeddings()
    if can_pack(inner) and is_plain(layer) and layer.bias is None and len(targets_N):
        with computed_by(picking(targets_N, temperature), [layer]):
            picked_N2 = labelled_logits(model, ids_BT, labels_BT)
        return picked_N2[:, 0], picked_N2[:, 1].bool()
    logits_NV = labelled_logits(model, ids_BT, labels_BT).float()
    scaled_NV = logits_NV if temperature == 1 else logits_NV / temperature
    losses_N = torch.nn.functional.cross_entropy(scaled_NV, targets_N, reduction="none")
    return -losses_N, logits_NV.argmax(dim=1) == targets_N


def labelled_logits(model: Any, ids_BT: Tensor, labels_BT: Tensor) -> Tensor:
    logits_NV: Tensor = labelled_output(model, ids_BT, labels_BT).logits[0]
    return logits_NV


def logits_of(model: Any, ids_BT: Tensor, labels_BT: Tensor, tokens: list[int]) -> Tensor:
    """The `labelled_logits` of a few tokens, in fp32. In bf16, those above 16 are 0.125 apart."""

    def in_fp32(layer: Any, inputs: Any, output: Tensor) -> Tensor:
        if type(layer) is torch.nn.Linear:
            bias = None if layer.bias is None else layer.bias[tokens].float()
            output = output.float()
            with torch.autocast(output.device.type, enabled=False):
                weight = layer.weight[tokens].float()
                output[..., tokens] = torch.nn.functional.linear(inputs[0].float(), weight, bias)
        return output

    with model.get_output_embeddings().register_forward_hook(in_fp32):
        return labelled_logits(model, ids_BT, labels_BT)[:, tokens]


def _split(ids_BT: Tensor, labelled_BT: Tensor, start: int) -> tuple[dict[str, Tensor], Tensor]:
    read_B1, written_B1 = (
        labelled_BT.int().argmax(1, keepdim=True),
        labelled_BT.sum(1, keepdim=True),
    )
    source_T = torch.arange(int(read_B1.max()), device=ids_BT.device)
    target_T = torch.arange(int(written_B1.max()), device=ids_BT.device)
    before_BT = ids_BT.gather(1, (read_B1 + target_T - 1).clamp(0, ids_BT.shape[1] - 1))
    before_BT[:, 0] = start
    inputs = {
        "input_ids": ids_BT[:, : len(source_T)],
        "attention_mask": (source_T < read_B1).long(),
        "decoder_input_ids": before_BT,
    }
    return inputs, target_T < written_B1


def tensors(rows: Sequence[Labelled], device: torch.device) -> tuple[Tensor, Tensor]:
    ids, labels = zip(*rows, strict=True)
    return padded(ids, 0).to(device), padded(labels, IGNORED).to(device)


def padded(rows: Sequence[list[int]], value: int) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [value] * (width - len(row)) for row in rows])


@torch.no_grad()
def label_logprobs(
    model: Any,
    rows: Sequence[Labelled],
    temperature: float = 1.0,
    title: str | None = None,
    journal: Journal = UNKEPT,
) -> list[list[float]]:
    """Return, for each row, the log-probability of each of its labels."""

    def compute(batch: list[int], advance: Callable[[float], None]) -> list[list[float]]:
        ids_BT, labels_BT = tensors([rows[i] for i in batch], model.device)
        logprobs_N, _ = token_logprobs(model, ids_BT, labels_BT, temperature)
        advance(len(batch))
        counts_B = (labels_BT[:, 1:] != IGNORED).sum(dim=1)
        return [part.tolist() for part in logprobs_N.split(counts_B.tolist())]

    return journal.open([rows, temperature], title).work(
        like_lengths([ids for ids, _ in rows]), compute, title
    )


def like_lengths(rows: Sequence[Sized]) -> list[list[int]]:
    """The rows' numbers in batches that hold little padding."""
    order, batches, start = sorted(range(len(rows)), key=lambda i: -len(rows[i])), [], 0
    while start < len(order):
        size = max(1, _BATCH_TOKENS // len(rows[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches
