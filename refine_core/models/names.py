"""What can be told about a model's name without loading anything."""

import hashlib
import re
from importlib.util import find_spec
from pathlib import Path

from refine_core.config.job import Endpoint, Engine
from refine_core.errors import InputError, missing_extra
from refine_core.models.adapters import Adapter
from refine_core.storage.files import sha256
from refine_core.storage.hub import ADAPTER_CONFIG
from refine_core.storage.mirror import local_path

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TINY_CAUSAL, TINY_SEQ2SEQ = TINY = ("tiny:causal", "tiny:seq2seq")
CALIBRATION_FILE = "calibration.json"
"""An audit leaves it in a model's folder. It is no part of the model's identity."""
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model")
STAGE = "stage:"


class StageModel(str):
    """Stands for `stage:NAME`: that stage's model, or in a check the one that it starts from.

    It is not hashed, since it follows from the record of its stage.
    """


def check_model_name(name: str) -> str:
    """Return the folder or the hub name to load. A model on S3 is downloaded."""
    if name.startswith(STAGE):
        raise InputError(
            f"{name} names a stage, which only a later one under `stages:` can do. "
            "For a finished run's model, write RUN/STAGE/model."
        )
    folder = local_path(name)
    if (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file():
        return str(folder)
    if folder.is_dir():
        raise InputError(
            f"The model folder {name} has no config.json. In a run, use <stage>/model."
        )
    if name not in TINY and not re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name):
        raise InputError(
            f"There is no model {name!r}. Give a folder, s3://BUCKET/PATH, a hub name, "
            f"{TINY_CAUSAL} or {TINY_SEQ2SEQ}."
        )
    return name


def folder_digest(name: str) -> str | None:
    """The hash of a model's files, unless it comes from the hub or from a stage."""
    if isinstance(name, StageModel) or not (folder := Path(check_model_name(name))).is_dir():
        return None
    files = sorted(path for path in folder.iterdir() if path.suffix in _MODEL_FILES)
    hashes = [sha256(path) for path in files if path.name != CALIBRATION_FILE]
    if adapter := Adapter.find(str(folder)):
        hashes += filter(None, map(folder_digest, adapter.local_bases()))
    return hashlib.sha256("".join(hashes).encode()).hexdigest()


def model_identity(endpoint: Endpoint) -> str:
    """What stored replies belong to: a folder's content, or else the model's name."""
    return (None if endpoint.url else folder_digest(str(endpoint.model))) or endpoint.model


def has_vllm() -> bool:
    return find_spec("vllm") is not None


def check_engine(engine: Engine, model: str) -> None:
    if engine == "vllm" and model in TINY:
        raise InputError(f"vLLM cannot load {model}. Set engine to transformers.")
    if engine == "vllm" and not has_vllm():
        raise missing_extra("vllm", "The engine vllm")
