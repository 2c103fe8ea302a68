"""What can be told about a model's name without loading anything."""

import re
from pathlib import Path

from refine_core.errors import InputError

TINY_CAUSAL = "tiny:causal"


def check_model_name(name: str) -> str:
    """Return the folder or the hub name to load."""
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return str(folder)
    if folder.is_dir():
        raise InputError(
            f"The model folder {name} has no config.json. In a run, use <stage>/model."
        )
    if name != TINY_CAUSAL and not re.fullmatch(r"\w[\w.-]*(?:/\w[\w.-]*)?", name):
        raise InputError(
            f"There is no model {name!r}. Give a local folder, a hub name, or {TINY_CAUSAL}."
        )
    return name
