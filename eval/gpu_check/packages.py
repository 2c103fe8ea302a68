"""What is installed, against what Refine asks for. Importing this needs no package."""

import re
import tomllib
from importlib.metadata import distributions
from pathlib import Path

_PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def missing_packages() -> list[str]:
    wanted, installed = map(_name_in, [_PROJECT["name"], *_PROJECT["dependencies"]]), _installed()
    return [name for name in wanted if name not in installed]


def unsupported_packages() -> list[str]:
    from packaging.requirements import Requirement

    extras, installed = _PROJECT["optional-dependencies"], _installed()
    wanted = map(Requirement, [*_PROJECT["dependencies"], *extras["deepspeed"], *extras["vllm"]])
    return [
        f"{each.name} {found} is not {each.specifier}"
        for each in wanted
        if (found := installed.get(_name_in(each.name)))
        and not each.specifier.contains(found, prereleases=True)
    ]


def _installed() -> dict[str, str]:
    """Of two copies, the earlier one on the path is imported."""
    return {_name_in(each.name or ""): each.version for each in reversed([*distributions()])}


def _name_in(text: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", text)[0].lower())
