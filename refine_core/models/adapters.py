"""A stored PEFT adapter, as far as it can be told from its files without torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from refine_core.errors import InputError, excerpt
from refine_core.storage.files import json_digest, sha256, write_json
from refine_core.storage.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    download_model,
    is_hub_name,
)
from refine_core.storage.mirror import is_s3, local_path

_BASE_NOTE = "base_weights.json"
CLASSIFIES = "SEQ_CLS"
HEADS = frozenset({"score", "classifier"})
"""What PEFT adds to a classifier's `modules_to_save`."""
# With any of these, a layer does more than add B times A to its output.
_VARIANTS = (
    *("use_dora", "lora_bias", "use_qalora", "use_bdlora", "alora_invocation_tokens"),
    *("layer_replication", "trainable_token_indices", "ensure_weight_tying", "megatron_config"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
)
# The others change the base's weights as the adapter loads.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    name: str
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> Self | None:
        """None for a whole model. Of a hub name, only what has been downloaded is seen."""
        if not (folder := local_path(name)).is_dir():
            if not (is_hub_name(name) and (cached := _snapshot(name))):
                return None
            folder = cached
        is_whole = any(any(folder.glob(f"{file}*")) for file in WEIGHTS)
        if is_whole or not (folder / ADAPTER_CONFIG).is_file():
            return None
        try:
            config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
            config["peft_type"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"The {ADAPTER_CONFIG} of {name} is damaged. Restore it.") from None
        return cls(name, folder, config)

    @classmethod
    def fetch(cls, name: str) -> Self | None:
        """As `find`, but it asks the hub."""
        if is_hub_name(name):
            download_model(name, ())
        return cls.find(name)

    @classmethod
    def at(cls, name: str) -> Self:
        if (found := cls.fetch(name)) is None:
            raise InputError(
                f"There is no adapter {excerpt(name, 200)}. Give a folder, s3://BUCKET/PATH or a "
                f"hub name that has {ADAPTER_CONFIG} and no whole model. In a run, use "
                "<stage>/adapter."
            )
        return found

    @property
    def base(self) -> str:
        """The model that it belongs on. A relative path is first tried from its own folder."""
        name = self.config.get("base_model_name_or_path")
        if not (name and isinstance(name, str)):
            raise InputError(
                f"The adapter {self.name} does not name its base. Set base_model_name_or_path in "
                f"its {ADAPTER_CONFIG}."
            )
        is_beside = not is_s3(name) and (self.folder / name / "config.json").is_file()
        return str(self.folder / name) if is_beside else name

    @property
    def weights(self) -> Path:
        for file in ADAPTER_WEIGHTS:
            if (self.folder / file).is_file():
                return self.folder / file
        raise InputError(f"The adapter {self.name} has no {ADAPTER_WEIGHTS[0]}. Copy that too.")

    @property
    def classifies(self) -> bool:
        return self.config.get("task_type") == CLASSIFIES

    @property
    def whole_layers(self) -> set[str]:
        """Those that it replaces, apart from a classifier's head."""
        return {*(self.config.get("modules_to_save") or ())} - (HEADS if self.classifies else set())

    @property
    def variant(self) -> str | None:
        """The setting that makes it other than plain LoRA."""
        usual = {"peft_type": ["LORA"], "bias": ["none"], "init_lora_weights": _HARMLESS_STARTS}
        odd = [key for key, own in usual.items() if self.config.get(key, own[0]) not in own]
        odd += [key for key in _VARIANTS if self.config.get(key)]
        return f"{odd[0]}={excerpt(self.config[odd[0]])}" if odd else None

    def require_same_base(self) -> None:
        """A redo puts other weights under the same name. To name another base is a choice."""
        if not (file := self.folder / _BASE_NOTE).is_file():
            return
        try:
            noted = dict(json.loads(file.read_bytes())).get(self.base)
        except (ValueError, TypeError):
            raise InputError(f"The {_BASE_NOTE} of {self.name} is damaged. Restore it.") from None
        if noted and noted != _weights_digest(local_path(self.base)):
            raise InputError(
                f"The adapter {self.name} was trained on other weights than those now in "
                f"{self.base}. Restore that model, or set base_model_name_or_path in the adapter's "
                f"{ADAPTER_CONFIG} to a copy of it."
            )

    def local_bases(self) -> list[str]:
        """Its base, if that has files that could change."""
        self.down_to_base(self.find)
        return [self.base] if local_path(self.base).is_dir() else []

    def down_to_base(self, look: Callable[[str], Self | None] | None = None) -> list[Self]:
        """Itself, and each adapter that it lies on. The last one's `base` is a whole model."""
        found = [self]
        while below := (look or self.fetch)(found[-1].base):
            if any(below.folder.samefile(each.folder) for each in found):
                raise InputError(
                    f"The adapter {below.name} is its own base. Correct base_model_name_or_path "
                    f"in its {ADAPTER_CONFIG}."
                )
            found.append(below)
        return found


def note_base(adapter: Path, base: str, weights: Path) -> None:
    """For a base that is a stage's model, whose files are in `weights`."""
    write_json(adapter / _BASE_NOTE, {base: _weights_digest(weights)})


def _weights_digest(folder: Path) -> str:
    return json_digest([sha256(file) for file in sorted(folder.glob("*.safetensors"))])


def adapter_digest(name: str) -> str:
    """The hash of what training goes on from. Where its base once lay is no part of that."""
    adapter = Adapter.at(name)
    config = adapter.config | {"base_model_name_or_path": None}
    return json_digest([sorted(config.items()), sha256(adapter.weights)])


def require_reachable_base(name: str) -> None:
    """For an adapter that is sent to other machines as a model, without what it lies on."""
    if adapter := Adapter.find(name):
        base = Path(adapter.base).expanduser()
        is_within = base.resolve().is_relative_to(adapter.folder.resolve())
        is_relative = not Path(adapter.config["base_model_name_or_path"]).is_absolute()
        if base.is_dir() and not (is_within and is_relative):
            raise InputError(
                f"The adapter {name} lies on {base}, a folder that only this machine has. Upload "
                "that with `refine data push`, and set base_model_name_or_path in the adapter's "
                f"{ADAPTER_CONFIG} to its address or to a hub name."
            )


def _snapshot(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        found = [try_to_load_from_cache(name, file) for file in ADAPTER_WEIGHTS]
    except HFValidationError:
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
