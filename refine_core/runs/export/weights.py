"""The parts of an export that need torch: a model in bf16, and an adapter with its check."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from refine_core.errors import InputError, RefineError
from refine_core.models import lora
from refine_core.models.adapters import Adapter, note_base
from refine_core.models.loading import ModelSpec, loading, save_weights, whole_model
from refine_core.models.merging import kind_of, on_base, write_tiny
from refine_core.models.names import TINY, check_model_name
from refine_core.models.stacking import stacked, why_not_stackable
from refine_core.runs.export.contents import BASE, Adapted, Base, Dtype
from refine_core.runs.export.trained import Trained
from refine_core.storage.hub import is_hub_name
from refine_core.storage.mirror import is_s3, local_path
from refine_core.training.origin import ADAPTER

logger = logging.getLogger(__name__)

_TEXT = "Why is ice slippery? A thin film of water covers it, and 17 + 25 = 42."
# Of the largest logit. fp32's rounding stays far below it, and another base is far above.
_LARGEST_GAP = 1e-4


def write_in_bf16(model: ModelSpec, folder: Path) -> None:
    """transformers knows which weights a model must keep in fp32."""
    save_weights(_load(model, torch.bfloat16), folder)


def write_adapter(
    trained: Trained, model: ModelSpec, folder: Path, dtype: Dtype, named: str | None
) -> Adapted:
    """Write one adapter that reaches as far back as it can. `named` renames its base."""
    adapters, base = _chain(trained)
    config, weights = stacked(adapters)
    if named:
        path = Path(check_model_name(named))
        is_folder = path.is_dir() and not is_s3(named)
        base = Base(str(path.absolute()) if is_folder else named, is_hub_name(named), base.stage)
    to_load = base.name
    if base.name in TINY:
        to_load = str(write_tiny(base.name, folder / BASE))
        base = replace(base, name=BASE, is_included=True)
    elif not base.is_on_hub:
        logger.warning(
            f"The adapter names its base as {base.name}, which others may not have. If they have "
            "it by another name, such as on the Hub, give that with --base-model."
        )
    lora.write_adapter(config, weights, base.name, folder)
    on = ModelSpec(to_load, trust_remote_code=model.trust_remote_code)
    gap, unties, tokens = _check(Adapter.at(str(folder)), on, model)
    if base.stage and not named:
        note_base(folder, base.name, local_path(base.name))
    if dtype == "bf16":
        lora.write_adapter(config, {k: x.bfloat16() for k, x in weights.items()}, base.name, folder)
    rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
    return Adapted(base, rank, len(adapters), gap, unties, tokens)


def _chain(trained: Trained) -> tuple[list[Adapter], Base]:
    """The adapters that can be joined, the earliest first, and what they lie on."""
    store, found = trained.workspace.store, list[Adapter]()
    for name in reversed(trained.lineage):
        key = f"{name}/{ADAPTER}"
        own = Adapter.at(str(trained.workspace.pull(key))) if store.list(key) else None
        if not own or (found and why_not_stackable(own, found)):
            logger.warning(f"The adapter's base is the model of the stage {name}. Export that too.")
            return found, Base(store.uri(f"{name}/model"), stage=name)
        found.insert(0, own)
    first = next(iter(trained.lineage.values()))
    base = Base(first.location(store), first.is_on_hub)
    for below in start.down_to_base() if (start := Adapter.fetch(base.name)) else ():
        if cause := why_not_stackable(below, found):
            raise InputError(
                f"The run started from the adapter {below.name}, and no one adapter can do the "
                f"work of both, as {cause}. Export the merged model, without --adapter."
            )
        found.insert(0, below)
        is_folder = Path(below.base).is_dir()
        base = Base(
            str(Path(below.base).absolute()) if is_folder else below.base, is_hub_name(below.base)
        )
    return found, base


@torch.no_grad()
def _check(adapter: Adapter, base: ModelSpec, merged: ModelSpec) -> tuple[float, bool, int | None]:
    """The largest gap in the logits, and the rest of `Adapted`. It holds one model at a time."""
    trusted = merged.trust_remote_code
    ids = AutoTokenizer.from_pretrained(merged.name, trust_remote_code=trusted)(_TEXT).input_ids
    inputs = {"input_ids": torch.tensor([ids[:32]])}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if merged.is_seq2seq else {}
    expected = _load(merged, torch.float32)(**inputs).logits
    fix = "Name a true copy of the model that the run started from with --base-model."
    try:
        model = on_base(adapter, base)
    except InputError as error:
        raise InputError(f"Cannot check the adapter on its base. {error}\n{fix}") from None
    gap = (model(**inputs).logits - expected).abs().max().item()
    if not gap <= _LARGEST_GAP * max(1, expected.abs().max().item()):
        raise RefineError(
            f"On {base.name}, the adapter's logits are up to {gap:.2g} from the merged model's, "
            f"so it was not exported. That base may have changed since the run. {fix}"
        )
    own, first = (each.config.get_text_config().vocab_size for each in (model, base))
    return gap, lora.unties(model), own if own != first else None


def _load(spec: ModelSpec, dtype: torch.dtype) -> Any:
    with loading(spec) as location:
        return whole_model(kind_of(spec.config), location, dtype, spec.trust_remote_code).eval()
