"""Makes a folder look like an installed package with methods."""

import sys

import pytest

from refine_core.methods import registry


def _forget_methods():
    registry._entries.cache_clear()
    sys.modules.pop("refine_core.cli.commands.init", None)  # Its help lists them.


@pytest.fixture
def on_path(monkeypatch):
    """Adds a folder to this process's path, and to that of the processes that it starts."""

    def add(folder):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
        _forget_methods()

    yield add
    _forget_methods()


def write_package(folder, name, method, code):
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[refine.methods]\n{method} = {name}:METHOD\n")
    (folder / f"{name}.py").write_text(code)
    return folder
