"""origin.json, in a training stage's folder: the model that it started from, and its adapters."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from refine_core.config.training import Lora
from refine_core.errors import InputError
from refine_core.models.names import TINY
from refine_core.storage.hub import is_hub_name
from refine_core.storage.mirror import is_s3
from refine_core.storage.store import Store
from refine_core.storage.workspace import Workspace

FILE = "origin.json"
MODEL, ADAPTER = "model", "adapter"
"""The stage's folders of these."""


class Origin(BaseModel):
    stage: str | None = None
    """An earlier one of the run. Else it started from `model`."""
    model: str | None = None
    is_on_hub: bool = False
    lora: Lora | None = None

    @classmethod
    def of(cls, name: str, lora: Lora | None, workspace: Workspace) -> Self:
        path = Path(name).expanduser().absolute()
        if path.name == MODEL and path.parent.parent == workspace.folder:
            return cls(stage=path.parent.name, lora=lora)
        model = name if name in TINY or is_s3(name) or is_hub_name(name) else str(path)
        return cls(model=model, is_on_hub=is_hub_name(name), lora=lora)

    @classmethod
    def read(cls, store: Store, stage: str) -> Self | None:
        """0.1.0 stored none."""
        try:
            return (
                cls.model_validate_json(text) if (text := store.read(f"{stage}/{FILE}")) else None
            )
        except ValueError:
            raise InputError(f"{store.uri(f'{stage}/{FILE}')} is damaged. Restore it.") from None

    def location(self, store: Store) -> str:
        """A name that loads the model that the stage started from."""
        return self.model or store.uri(f"{self.stage}/{MODEL}")
