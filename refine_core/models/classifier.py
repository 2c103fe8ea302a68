"""A sequence classifier with one output: making one of a causal model, and its scores.

Shapes: R = rows, T = positions, H = the model's width.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from refine_core.errors import InputError
from refine_core.models import tiny, transfer
from refine_core.models.fast.layers import computed_by, for_training
from refine_core.models.fast.packing import Pack, can_pack
from refine_core.models.loading import ModelSpec, device, loading
from refine_core.models.logprobs import padded
from refine_core.models.names import TINY
from refine_core.storage.hub import WEIGHTS

HEAD = "score"
"""What transformers calls the head of a causal classifier. An encoder's has another name."""
IS_BACKENDS = "refine_is_backends"
"""It marks a backend's model, whose weights may be kept elsewhere until a pass needs them."""

Encoded = Mapping[str, list[int]]
"""A tokenizer's output for one row."""


def is_classifier(model: Any) -> bool:
    return hasattr(model, HEAD)


def require_scorable(spec: ModelSpec) -> None:
    """Raise unless the model is causal, and has or can get a head with one output."""
    config, fix = spec.config, "Use a causal model, or a reward model that was made of one."
    if has_head(config) and config.num_labels != 1:
        raise InputError(f"model: {spec.name} has {config.num_labels} outputs, not one. {fix}")
    if not is_classifier(empty_classifier(spec)):
        raise InputError(f"model: {spec.name} is not a causal model. {fix}")


def empty_classifier(spec: ModelSpec) -> Any:
    """The classifier's layers, with no storage behind their weights."""
    kind: Any = AutoModelForSequenceClassification
    with loading(spec, "model with a classifier in transformers"), torch.device("meta"):
        return kind.from_config(spec.config, trust_remote_code=spec.trust_remote_code)


def load_classifier(
    spec: ModelSpec, dtype: torch.dtype | str, to_device: bool, seed: int | None = None
) -> Any:
    """A causal model gets a new head from `seed`. Without one, the head must be stored."""
    kind: Any = AutoModelForSequenceClassification
    is_new = seed is not None and (spec.name in TINY or not has_head(spec.config))
    with loading(spec, weights=WEIGHTS) as location:
        if spec.name in TINY:
            causal = tiny.causal()
            causal.config.num_labels = 1
            model = kind.from_config(causal.config)
            model.model = causal.model.to(torch.float32 if isinstance(dtype, str) else dtype)
        else:
            how = {"trust_remote_code": spec.trust_remote_code, "use_kernels": False}
            model, found = kind.from_pretrained(
                location, dtype=dtype, num_labels=1, output_loading_info=True, **how
            )
            if missing := [k for k in found["missing_keys"] if not (is_new and k.startswith(HEAD))]:
                raise ValueError(f"its files lack {len(missing)} weights, such as {min(missing)}.")
    if is_new:
        setattr(model, HEAD, _new_head(getattr(model, HEAD), seed or 0))
    getattr(model, HEAD).float()  # It is trained, even beside a frozen model in bf16.
    return (model.to(device()) if to_device else model).eval()


def has_head(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _new_head(like: Any, seed: int) -> torch.nn.Linear:
    """Alike on any backend. It is far smaller than transformers' own, whose random scores a short
    run would spend its steps on unlearning."""
    head = torch.nn.Linear(like.in_features, 1, like.bias is not None)
    generator = torch.Generator().manual_seed(seed)
    for weight in head.parameters():
        torch.nn.init.normal_(weight, std=1 / like.in_features, generator=generator)
    return head


def reads_prompts_once(model: Any) -> bool:
    """Code from a model's own repository may pool otherwise than at the last token."""
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    modules = (kind.__module__ for kind in type(plain).__mro__)
    is_stock = next(m for m in modules if not m.startswith("torch.")).startswith("transformers.")
    return is_classifier(model) and is_stock and can_pack(model)


def scores_of(model: Any, rows: Sequence[Encoded]) -> Tensor:
    """Each row's score, in one pass, as transformers gives it for that row alone.

    For a causal model that is the score at the last token that is not the padding token.
    """
    inner = getattr(model, "module", model)  # DDP and DeepSpeed wrap it.
    place = device() if hasattr(inner, IS_BACKENDS) else inner.device
    pad = getattr(inner.config.get_text_config(), "pad_token_id", None)
    parts = getattr(inner, HEAD).modules() if is_classifier(inner) else ()
    heads = [x for x in parts if type(x) is torch.nn.Linear and x.out_features == 1]
    if not reads_prompts_once(inner):
        rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
        inputs = {
            name: padded([row[name] for row in rows], (name == "input_ids" and pad) or 0)
            for name in rows[0]
        }
        inputs = {name: transfer.to_device(x, place) for name, x in inputs.items()}
        more = {"use_cache": False} if is_classifier(inner) else {}
        with computed_by(_in_fp32, heads):
            output = model(**inputs, **more)
        scores_R: Tensor = output.logits[:, 0].float()
        return scores_R
    pack = Pack([up_to_score(row["input_ids"], pad) for row in rows], place)
    places_R = transfer.indices_on([places[-1] for places in pack.places], place)

    def at_places(head: Any, states_1TH: Tensor) -> Tensor:
        """Every position gets all the scores, so they come out wherever the model pools."""
        scores_R = _in_fp32(head, torch.nn.functional.embedding(places_R, states_1TH[0]))[:, 0]
        return scores_R.expand(*states_1TH.shape[:2], -1)

    with computed_by(at_places, heads), for_training(inner):
        scores_1R: Tensor = model(**pack.inputs()).logits
    return scores_1R[0]


def up_to_score(ids: list[int], pad: int | None) -> list[int]:
    return ids[: max((t for t, token in enumerate(ids) if token != pad), default=0) + 1]


def _in_fp32(head: Any, states: Tensor) -> Tensor:
    """Autocast leaves this alone. In bf16, close scores would tie."""
    scores: Tensor = (states.float() * head.weight[0].float()).sum(-1, keepdim=True)
    return scores if head.bias is None else scores + head.bias.float()
