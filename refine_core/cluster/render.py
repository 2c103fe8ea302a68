"""Manifests from charts/refine-job, which is their one source."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from refine_core.cluster.connection import Object, program
from refine_core.errors import InputError

CHART = (Path(__file__).parent / "chart").resolve()


def render(name: str, namespace: str, layers: Sequence[dict[str, Any]]) -> list[Object]:
    """Later layers of values win over earlier ones."""
    command = [program("helm", "render a job's manifests"), "template", f"--namespace={namespace}"]
    with tempfile.TemporaryDirectory() as folder:
        for number, values in enumerate(layers):
            (file := Path(folder, f"{number}.yaml")).write_text(yaml.safe_dump(values))
            command.append(f"--values={file}")
        done = subprocess.run([*command, "--", name, CHART], capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n\nUse --debug")[0].strip()
        raise InputError(said.removeprefix("Error: ").rpartition("): ")[2])
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return [item for each in objects for item in each.get("items", [each])]
