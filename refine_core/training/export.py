"""Writing a stage's model, which appears only once it has loaded again with the trained loss.

Adapters are merged into it, and are also kept on their own. QLoRA's go on the unquantized base.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel

from refine_core.errors import InputError, RefineError
from refine_core.generation.chat import Chat
from refine_core.generation.loading import load_chat
from refine_core.models import lora
from refine_core.models.adapters import note_base
from refine_core.models.classifier import is_classifier, load_classifier, scores_of
from refine_core.models.labels import Labelled, continued
from refine_core.models.loading import context_length, device, load_model, save_weights
from refine_core.models.logprobs import label_logprobs
from refine_core.models.value_head import VALUE_HEAD
from refine_core.storage.files import new_folder, write_json
from refine_core.training import origin
from refine_core.training.best import Best, trained_weights
from refine_core.training.origin import ADAPTER, MODEL, Origin
from refine_core.training.setup import Setup

logger = logging.getLogger(__name__)

# Every stage can be checked on these, whether or not it has replies to learn or rows held out.
_EXCHANGES = (
    ("What is 17 + 25?", "17 + 25 = 42. The answer is 42."),
    ("Name a primary colour.", "Red is one, and blue is another."),
    ("Why is ice slippery?", "A thin film of water covers it."),
)
_MOST_TOKENS = 96

# How far a row's loss may move: in fp32; from a model that was loaded in bf16, where constants such
# as Gemma's embedding scale were rounded; and from one that DeepSpeed computes in bf16,
# which alone has moved a row of SmolLM2's by 0.17.
_FP32 = {"atol": 1e-3, "rtol": 0.0}
_BF16_CONSTANTS = {"atol": 0.01, "rtol": 0.005}
_BF16 = {"atol": 0.5, "rtol": 0.1}


@torch.no_grad()
def export_model(setup: Setup, best: Best | None) -> None:
    """Write the stage's `model/`. All ranks call this, and the trained one is then of no use."""
    model = setup.model.eval()
    rows = _rows(setup.chat, model.config)
    sharded = None
    if _is_made_on_cpu(setup):
        with setup.spec.autocast():
            sharded = _losses(model, rows)
        model = _gathered(setup)

    def write() -> None:
        if sharded is not None and setup.is_quantized:
            _report_shift(setup, sharded, _losses(model.float(), rows))
        elif sharded is not None:
            limits = _BF16 if setup.spec.bf16 else _FP32
            _compare(setup, sharded, _losses(model.float(), rows), limits)
        if best:
            best.restore(model)
        limits = _BF16_CONSTANTS if setup.spec.bf16 and setup.settings.lora else _FP32
        expected = _losses(model.float(), rows)
        folder, workspace = setup.context.folder, setup.context.workspace
        start = Origin.of(setup.spec.name, setup.settings.lora, workspace)
        write_json(folder / origin.FILE, start.model_dump(mode="json"))
        adapter = new_folder(folder / ADAPTER) if start.lora else nullcontext()
        with new_folder(folder / MODEL) as draft, adapter as adapter_draft:
            if hasattr(model, VALUE_HEAD):
                delattr(model, VALUE_HEAD)
            if adapter_draft:
                _save_adapter(model, setup.chat, start.location(workspace.store), adapter_draft)
                if start.stage:
                    note_base(adapter_draft, start.location(workspace.store), Path(setup.spec.name))
            _save(model, setup.chat, draft)
            model.to("meta")  # Frozen weights make room for the copy that is loaded.
            _compare(setup, expected, _reloaded_losses(setup, draft), limits)

    setup.rank_group.from_lead(write)


def _is_made_on_cpu(setup: Setup) -> bool:
    """A GPU that held shards, or a frozen model in bf16, may have no room for the whole in fp32."""
    is_narrow = bool(setup.settings.lora and setup.spec.bf16)
    return setup.backend.is_sharded or setup.is_quantized or (is_narrow and device().type != "cpu")


def _gathered(setup: Setup) -> Any:
    """The whole model with its fp32 masters, on the first rank's CPU."""
    model = setup.load_trainable(False).float().eval() if setup.context.ranks.leads else None
    setup.rank_group.gather(None)
    for name, weight in trained_weights(setup.backend):
        if model is not None:
            model.get_parameter(name).copy_(weight)
    return model


def _report_shift(setup: Setup, quantized: torch.Tensor, whole: torch.Tensor) -> None:
    logger.info(
        f"{setup.context.stage}: the export has the adapters on the unquantized model. On three "
        f"test exchanges, its mean {'score' if setup.classifies else 'loss'} is "
        f"{whole.mean():.3f}, and the 4-bit model's {quantized.mean():.3f}."
    )


def _save_adapter(model: Any, chat: Chat, base: str, folder: Path) -> None:
    """With the template and the end tokens of its training, which its base may lack."""
    lora.save_adapter(model, base, folder)
    chat.tokenizer.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _save(model: Any, chat: Chat, folder: Path) -> None:
    plain = lora.merged(model) if isinstance(model, PeftModel) else model
    plain.config.use_cache = True
    save_weights(plain, folder)
    chat.tokenizer.save_pretrained(folder)


def _reloaded_losses(setup: Setup, folder: Path) -> torch.Tensor:
    """With nothing but the folder's own weights, tokenizer and template."""
    spec = replace(setup.spec, name=str(folder), chat_template=None, six_blocks=False)
    try:
        chat, to_device = load_chat(spec), not _is_made_on_cpu(setup)
        if setup.classifies:
            model = load_classifier(spec, torch.float32, to_device)
        else:
            model = load_model(spec, chat, torch.float32, to_device)
    except InputError as error:
        raise _failure(setup, f"does not load. {str(error).splitlines()[0]}") from None
    return _losses(model, _rows(chat, model.config))


def _rows(chat: Chat, config: Any) -> list[Labelled]:
    rows, most = [], min(_MOST_TOKENS, context_length(config))
    for question, answer in _EXCHANGES:
        prompt = chat.encode(chat.render([{"role": "user", "content": question}]))
        ids, labels = continued(prompt, [*chat.encode(answer), chat.end_of_turn])
        rows.append((ids[-most:], labels[-most:]))
    return rows


def _losses(model: Any, rows: Sequence[Labelled]) -> torch.Tensor:
    """A classifier's scores stand in for them."""
    if is_classifier(model):
        whole = [{"input_ids": ids} for ids, _ in rows]
        return scores_of(model, whole).cpu()
    return torch.tensor([-fmean(logprobs) for logprobs in label_logprobs(model, rows)])


def _compare(
    setup: Setup, expected: torch.Tensor, found: torch.Tensor, limits: dict[str, Any]
) -> None:
    if not torch.allclose(found, expected, **limits):
        row = (found - expected).abs().argmax()
        what = f"{'score' if setup.classifies else 'loss'} of {found[row]:.4f}"
        cause = f"has a {what} where the trained model has {expected[row]:.4f}."
        raise _failure(setup, cause)


def _failure(setup: Setup, cause: str) -> RefineError:
    stage = setup.context.stage
    return RefineError(
        f"{stage}: the export {cause}\nIt was not kept, and the checkpoints are intact. Check the "
        "disk, then run again. If it fails again, transformers cannot store this model as it was "
        "trained" + (f": change {stage}.lora.target_modules." if setup.settings.lora else ".")
    )
