"""Writing a stage's model or adapter, with its tokenizer and its card."""

import json
import logging
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from refine_core.audit.abstaining.certificate import Certificate
from refine_core.errors import InputError, RefineError
from refine_core.models.names import CALIBRATION_FILE
from refine_core.runs.export import card
from refine_core.runs.export.card import Card
from refine_core.runs.export.contents import Contents, Dtype, Task
from refine_core.runs.export.output import new_export
from refine_core.runs.export.trained import Trained
from refine_core.runs.record import RunRecord
from refine_core.storage.files import write_text
from refine_core.storage.store import files_in
from refine_core.storage.workspace import Workspace
from refine_core.training.origin import ADAPTER, MODEL

logger = logging.getLogger(__name__)

_WEIGHTS_AND_CONFIG = re.compile(r"model.*\.safetensors(\.index\.json)?|config\.json")


def export_run(
    run: str,
    output: str,
    *,
    stage: str | None = None,
    dtype: Dtype = "fp32",
    adapter: bool = False,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Export a stage's model, by default the job's final one, and return where it is."""
    if base_model and not adapter:
        raise InputError("--base-model names an adapter's base. Add --adapter, or leave it out.")
    trained = Trained.find(run, stage)
    store, key = trained.workspace.store, f"{trained.stage}/{MODEL}"
    if adapter:
        _require_adapter(trained)
    if adapter or dtype != "fp32":
        require_trust(trained.run, run, trust_remote_code)
    with new_export(output, trained.workspace) as folder:
        where, stored = Workspace.at(output).store.uri(), store.list(key)
        model = trained.workspace.pull(key)
        contents = _write(trained, model, folder, dtype, adapter, base_model, trust_remote_code)
        write_text(folder / card.FILE, Card(trained, contents).render())
        if store.list(key) != stored:
            raise RefineError(f"{store.uri(key)} changed during the export. Run it again.")
    _tell(trained, contents)
    return where


def require_trust(run: RunRecord, location: str, is_trusted: bool) -> None:
    """Before its model is loaded. Whoever wrote run.json cannot consent for the caller."""
    if run.job.get("trust_remote_code") and not is_trusted:
        raise InputError(
            f"The job of {location} has trust_remote_code, so loading its model may run code that "
            "came with it. If you trust the run, give --trust-remote-code, or in Python "
            "trust_remote_code=True."
        )


def _require_adapter(trained: Trained) -> None:
    name, store = trained.stage, trained.workspace.store
    if not store.list(f"{name}/{ADAPTER}"):
        cause = "it trained all weights, without `lora`"
        if trained.lineage[name].lora:
            cause = "an earlier Refine stored it, and kept only the merged model"
        raise InputError(f"The stage {name} has no adapter, as {cause}. Leave out --adapter.")


def _write(
    trained: Trained,
    model: Path,
    folder: Path,
    dtype: Dtype,
    adapter: bool,
    base_model: str | None,
    trusted: bool,
) -> Contents:
    config, has_code = _config(model), bool(trained.run.job.get("trust_remote_code"))
    contents = Contents(_task(config), dtype, has_code and "auto_map" in config)
    is_copy = dtype == "fp32" and not adapter
    if (model / CALIBRATION_FILE).exists():
        is_kept = is_copy and trained.tests and Certificate.read(model)
        contents = replace(contents, certificate="kept" if is_kept else "dropped")
    for path in files_in(model):
        name = path.relative_to(model).as_posix()
        is_void = name == CALIBRATION_FILE and contents.certificate != "kept"
        if not is_void and (is_copy or not _WEIGHTS_AND_CONFIG.fullmatch(name)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    if is_copy:
        return contents
    from refine_core.models.loading import ModelSpec
    from refine_core.runs.export import weights

    spec = ModelSpec(str(model), trust_remote_code=trusted)
    if adapter:
        written = weights.write_adapter(trained, spec, folder, dtype, base_model)
        return replace(contents, adapter=written)
    weights.write_in_bf16(spec, folder)
    return contents


def _config(model: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((model / "config.json").read_bytes()))
        index = model / "model.safetensors.index.json"
        shards = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
        for name in {*shards} or ["model.safetensors"]:
            with safe_open(model / name, "numpy"):  # It finds a file that was cut short.
                pass
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):
        raise InputError(
            f"The model in {model} is damaged. Restore it, or redo its stage."
        ) from None
    return config


def _task(config: dict[str, Any]) -> Task:
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures", ())):
        return "classifier"
    return "seq2seq" if config.get("is_encoder_decoder") else "causal"


def _tell(trained: Trained, contents: Contents) -> None:
    what = "adapter" if contents.adapter else "model"
    logger.info(f"Exported the {what} of the stage {trained.stage} in {contents.dtype}.")
    for gate in (gate for tested in trained.tests for gate in tested.report.gates):
        if not gate.passed:
            logger.warning(f"The gate {gate.gate} failed, and the card says so: {gate.reason}.")
    if not trained.tests:
        logger.warning("No finished audit has tested this model, and the card says so.")
    if contents.certificate == "dropped":
        logger.warning(
            f"{CALIBRATION_FILE} is left out, as its guarantee is for the audited files alone. "
            "`refine serve --abstain` needs the run, or a whole export in fp32."
        )
