"""The probability that a model gives to text that it did not write.

Shapes: B = rows, T = positions, N = labelled tokens, V = vocabulary.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from refine_core.models.fast.chunked_logprobs import picking
from refine_core.models.fast.layers import computed_by, for_training, is_plain
from refine_core.models.fast.packing import Pack, can_pack
from refine_core.models.fast.stepping import start_token
from refine_core.models.labels import FILLER, IGNORED, Labelled, label_count
from refine_core.models.loading import device
from refine_core.models.transfer import indices_on, to_device
from refine_core.storage.journal import UNKEPT, Journal

_BATCH_TOKENS, _SOFTMAX_TOKENS = 2048, 256
_GROUP_TOKENS = 8192
_MOST_FILES = 1024
"""In a journal, for one request."""
_IS_PLAIN = "refine_has_plain_logits"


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
        stack.callback(hold, narrow, False)
        hold(narrow.keys() - {p for block in blocks for p in block.parameters()}, True)
        for block in set(blocks) - inner:
            own = [*block.parameters()]
            stack.enter_context(block.register_forward_pre_hook(lambda *_, x=own: hold(x, True)))
            stack.enter_context(block.register_forward_hook(lambda *_, x=own: hold(x, False)))
        with torch.autocast(model.device.type, enabled=False):
            yield


def labelled_output(
    model: Any, rows: Sequence[Labelled], place: torch.device, mask: Any = None, **more: Any
) -> Any:
    """Run the model on the rows, on the device `place`, and keep what predicts each label.

    Only those positions reach the output layer, in row order, as one sequence. Rows that are not
    packed are padded on the right, where a causal model needs no mask, since no label follows
    padding. A `mask` takes the place of the one that such a model would make itself. An encoder
    reads what comes before the first label.
    """
    inner = unwrapped(model)
    wanted = [[t for t, label in enumerate(labels[1:]) if label != IGNORED] for _, labels in rows]
    if mask is None and can_pack(inner) and any(wanted):
        inputs, places_N = _packed(rows, wanted, place)
    else:
        inputs, places_N = _padded(inner, rows, place)
        inputs = ({} if mask is None else {"attention_mask": mask}) | inputs

    def keep(_: Any, given: tuple[Tensor]) -> Tensor:
        # Rows may share a place. Unlike indexing, this adds their gradients in a fixed order.
        return torch.nn.functional.embedding(places_N[None], given[0].flatten(0, 1))

    last = inner.get_output_embeddings()
    with last.register_forward_pre_hook(keep, prepend=True), for_training(inner):
        return model(**inputs, **more)


def unwrapped(model: Any) -> Any:
    """DDP and DeepSpeed wrap the model."""
    return getattr(model, "module", model)


def has_plain_head(model: Any) -> bool:
    """Whether its logits are the last states times the output layer's weight, and no more."""
    layer = (inner := unwrapped(model)).get_output_embeddings()
    is_last = getattr(inner, _IS_PLAIN, False) or can_pack(inner)
    return bool(is_last and is_plain(layer) and layer.bias is None)


def _packed(
    rows: Sequence[Labelled], wanted: list[list[int]], place: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """A row is read only as far as its last wanted position."""
    read = [ids[: max(own, default=-1) + 1] for (ids, _), own in zip(rows, wanted, strict=True)]
    pack = Pack(read, place)
    places = [row[t] for row, own in zip(pack.places, wanted, strict=True) for t in own]
    return pack.inputs(), indices_on(places, place)


def _padded(
    model: Any, rows: Sequence[Labelled], place: torch.device
) -> tuple[dict[str, Any], Tensor]:
    ids_BT, labels_BT = tensors(rows)
    if model.config.is_encoder_decoder:
        parts, wanted_BT = _split(ids_BT, labels_BT != IGNORED, start_token(model))
    else:
        parts = {"input_ids": ids_BT}
        wanted_BT = torch.nn.functional.pad(labels_BT[:, 1:] != IGNORED, (0, 1))
    inputs = {name: to_device(part.contiguous(), place) for name, part in parts.items()}
    return {**inputs, "use_cache": False}, to_device(wanted_BT.flatten().nonzero()[:, 0], place)


def targets_of(rows: Sequence[Labelled], place: torch.device) -> Tensor:
    """The labels that `labelled_output` predicts, in its order."""
    return indices_on([x for _, labels in rows for x in labels[1:] if x != IGNORED], place)


def padding_mask(rows: Sequence[Labelled], place: torch.device) -> Tensor:
    return to_device(padded([[1] * len(ids) for ids, _ in rows], 0), place)


class TokenScores(NamedTuple):
    logprobs: Tensor
    """Of each label, in row order."""
    is_likeliest: Tensor
    aux_loss: Tensor | None
    entropy: Tensor | None


def score_rows(
    model: Any,
    rows: Sequence[Labelled],
    temperature: float = 1.0,
    mask: Any = None,
    aux_loss: bool = False,
    entropy: bool = False,
) -> TokenScores:
    """With `aux_loss`, a mixture of experts also gives its load-balancing loss."""
    inner, more = unwrapped(model), {"output_router_logits": True} if aux_loss else {}
    # A probed model is a backend's, which may keep the weights elsewhere until a pass needs them.
    place = device() if hasattr(inner, _IS_PLAIN) else inner.device
    if aux_loss:  # Padding is routed too, and must not count.
        mask = padding_mask(rows, place)
    layer, targets_N = inner.get_output_embeddings(), targets_of(rows, place)
    is_chunked = has_plain_head(model) and len(targets_N) > 0
    with computed_by(picking(targets_N, temperature, entropy), [layer] if is_chunked else []):
        output = labelled_output(model, rows, place, mask, **more)
    found, aux = output.logits[0], output.aux_loss if aux_loss else None
    if not is_chunked:  # A part's softmax is made again in the backward pass, and so is not kept.
        parts = zip(found.split(_SOFTMAX_TOKENS), targets_N.split(_SOFTMAX_TOKENS), strict=True)
        found = torch.cat(
            [
                checkpoint(_picked, *part, temperature, entropy, use_reentrant=False)
                for part in parts
            ]
        )
    return TokenScores(
        found[:, 0], found[:, 1].bool(), aux, found[:, 2].detach() if entropy else None
    )


def _picked(logits_NV: Tensor, targets_N: Tensor, temperature: float, entropy: bool) -> Tensor:
    """The columns that `picking` gives, from the full logits."""
    logprobs_NV = (logits_NV.float() / temperature).log_softmax(1)
    found = [logprobs_NV.gather(1, targets_N[:, None])[:, 0], logits_NV.argmax(1) == targets_N]
    found += [torch.special.entr(logprobs_NV.detach().exp()).sum(1)] if entropy else []
    return torch.stack(found, 1)


@torch.no_grad()
def probe_logits(model: Any) -> None:
    """Let `score_rows` do without the full logits, if the model neither scales nor caps them."""
    given: list[Tensor] = []

    def replace(_: Any, __: Any, logits: Tensor) -> Tensor:
        given.append(torch.linspace(-1e3, 1e3, logits.numel()).view(logits.shape).to(logits))
        return given[0].clone()

    found = False
    if not (model.config.is_encoder_decoder or can_pack(model)):
        with model.get_output_embeddings().register_forward_hook(replace):
            output = labelled_output(model, [FILLER], device())
        found = len(given) == 1 and torch.equal(output.logits.float(), given[0].float())
    setattr(model, _IS_PLAIN, found)


def aux_loss_weight(model: Any) -> float:
    """Of a mixture of experts' load-balancing loss, as its config has it. Else 0."""
    config = model.config.get_text_config()
    # A dense model may have the config of a mixture, with one expert or none.
    counts = [getattr(config, key, None) for key in ("num_local_experts", "num_experts")]
    has_router = hasattr(config, "output_router_logits") and not model.config.is_encoder_decoder
    has_router &= not any(count in (0, 1) for count in counts)
    return float(getattr(config, "router_aux_loss_coef", 0) or 0) if has_router else 0.0


def logits_of(model: Any, rows: Sequence[Labelled], tokens: list[int]) -> Tensor:
    """A few tokens' logits at each label, in fp32. In bf16, those above 16 are 0.125 apart."""
    chosen = indices_on(tokens, model.device)

    def in_fp32(layer: Any, inputs: Any, output: Tensor) -> Tensor:
        if type(layer) is torch.nn.Linear:
            bias = None if layer.bias is None else layer.bias[chosen].float()
            output = output.float()
            with torch.autocast(output.device.type, enabled=False):
                weight = layer.weight[chosen].float()
                output[..., chosen] = torch.nn.functional.linear(inputs[0].float(), weight, bias)
        return output

    with model.get_output_embeddings().register_forward_hook(in_fp32):
        logits_NV: Tensor = labelled_output(model, rows, model.device).logits[0]
    return logits_NV[:, chosen]


def _split(ids_BT: Tensor, labelled_BT: Tensor, start: int) -> tuple[dict[str, Tensor], Tensor]:
    read_B1, written_B1 = (
        labelled_BT.int().argmax(1, keepdim=True),
        labelled_BT.sum(1, keepdim=True),
    )
    source_T = torch.arange(int(read_B1.max()))
    target_T = torch.arange(int(written_B1.max()))
    before_BT = ids_BT.gather(1, (read_B1 + target_T - 1).clamp(0, ids_BT.shape[1] - 1))
    before_BT[:, 0] = start
    inputs = {
        "input_ids": ids_BT[:, : len(source_T)],
        "attention_mask": (source_T < read_B1).long(),
        "decoder_input_ids": before_BT,
    }
    return inputs, target_T < written_B1


def tensors(rows: Sequence[Labelled]) -> tuple[Tensor, Tensor]:
    """The ids and the labels, padded on the right, on the host."""
    ids, labels = zip(*rows, strict=True)
    return padded(ids, 0), padded(labels, IGNORED)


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
        found = iter(score_rows(model, [rows[i] for i in batch], temperature).logprobs.tolist())
        advance(len(batch))
        counts = [sum(label != IGNORED for label in rows[i][1][1:]) for i in batch]
        return [[*islice(found, count)] for count in counts]

    return journal.open([rows, temperature], title).work(
        like_lengths([ids for ids, _ in rows]), compute, title
    )


def totals(logprobs_N: Tensor, rows: Sequence[Labelled]) -> list[Tensor]:
    """Each row's sum."""
    return [own.sum() for own in logprobs_N.split([*map(label_count, rows)])]


@torch.no_grad()
def total_logprobs(
    model: Any,
    groups: Sequence[Sequence[Labelled]],
    title: str | None = None,
    journal: Journal = UNKEPT,
) -> list[list[float]]:
    """Return the log-probability of each row's labels as a whole, by group.

    A group's rows share a pass where they can, and so on the fast path their common start.
    """
    pieces: list[list[tuple[int, int]]] = []
    sizes: list[Sized] = []
    for number, group in enumerate(groups):
        longest = max((len(ids) for ids, _ in group), default=1)
        for start in range(0, len(group), most := max(2, _GROUP_TOKENS // longest)):
            pieces.append([(number, row) for row in range(len(group))[start : start + most]])
            sizes.append(range(longest * len(pieces[-1])))
    passes = [[place for i in own for place in pieces[i]] for own in like_lengths(sizes)]

    def compute(batch: list[int], advance: Callable[[float], None]) -> Iterator[list[float]]:
        for number in batch:
            rows = [groups[group][row] for group, row in passes[number]]
            found = torch.stack(totals(score_rows(model, rows).logprobs, rows)).tolist()
            advance(1)
            yield found

    numbers, size = [*range(len(passes))], len(passes) // _MOST_FILES + 1
    batches = [numbers[start : start + size] for start in numbers[::size]]
    results = journal.open([groups, passes], title).work(batches, compute, title)
    known = dict(zip(chain(*passes), chain(*results), strict=True))
    return [[known[number, row] for row in range(len(own))] for number, own in enumerate(groups)]


def like_lengths(rows: Sequence[Sized]) -> list[list[int]]:
    """The rows' numbers in batches that hold little padding."""
    order, batches, start = sorted(range(len(rows)), key=lambda i: -len(rows[i])), [], 0
    while start < len(order):
        size = max(1, _BATCH_TOKENS // len(rows[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches
