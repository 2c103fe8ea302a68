"""Sending a job to a cluster. All that can be checked is checked before anything changes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from refine_core.cluster.bundle import Bundle
from refine_core.cluster.connection import Cluster, Object
from refine_core.cluster.platform import DEFAULT, Platform
from refine_core.cluster.render import render
from refine_core.cluster.watch import status_of
from refine_core.cluster.workloads import Workloads, name_of, output_of, ranks_of, workload_in
from refine_core.config import Job
from refine_core.errors import InputError
from refine_core.runs.jobs import parse_job, read_yaml
from refine_core.runs.preflight import check_inputs, check_ranks, check_stage_names
from refine_core.runs.stored import kept_stages, open_run
from refine_core.storage import transfer
from refine_core.storage.mirror import is_s3
from refine_core.storage.workspace import Workspace
from refine_core.telemetry.progress import say

_NAME = re.compile("[a-z]([-a-z0-9]{0,34}[a-z0-9])?")
_OWN_VALUES = {"job": "JOB", "overrides": "--set"}


@dataclass(frozen=True)
class Request:
    job: Job
    name: str
    values: Sequence[Path]
    """Files of values for the chart."""
    chosen: dict[str, str]
    """Values that win over those files."""
    files: Sequence[Path]
    redo: str | None
    checks_data: bool


class Submission:
    def __init__(self, cluster: Cluster, request: Request) -> None:
        self._request, self._workloads = request, Workloads(cluster)
        if not _NAME.fullmatch(request.name):
            raise InputError(
                f"{request.name!r} cannot be part of a pod's name. Give --name with at most 36 "
                "small letters, digits and hyphens, and a letter first."
            )
        check_stage_names(request.job, request.redo)
        if request.redo and not request.checks_data:
            raise InputError("--redo has to read the data. Leave out --no-check-data.")
        layers = [*map(_read_values, request.values), request.chosen]
        named = [layer["platform"] for layer in layers if layer.get("platform")]
        self.platform = Platform(cluster, named[-1] if named else DEFAULT)
        self._bundle = Bundle(request.job, self.platform.settings["uploads"], request.checks_data)
        for path in request.files:
            self._bundle.add_file(path)
        text = yaml.safe_dump(self._bundle.job, sort_keys=False, allow_unicode=True)
        own = {"job": text, "files": self._bundle.files}
        self.objects = render(request.name, cluster.namespace, [self._defaults(), *layers, own])
        self.workload = workload_in(self.objects)
        self.output = output_of(self.workload)
        if request.redo and not is_s3(self.output):
            raise InputError(f"--redo cannot reach {self.output} from here. Use an s3:// output.")
        check_ranks(request.job, ranks_of(self.workload))

    def run(self, dry: bool) -> None:
        request = self._request
        self._workloads.check(self.objects)
        ended = self._ended_namesakes()
        with self.platform.store():
            hashes = (
                check_inputs(request.job, runs_here=False).hashes if request.checks_data else {}
            )
            job = parse_job(self._bundle.job | {"output": self.output}, "the job")
            workspace = Workspace.for_output(self.output) if is_s3(self.output) else None
            if workspace and request.checks_data:
                for name, stage in kept_stages(job, hashes, workspace, request.redo).items():
                    say(f"{name}: {'already done' if stage.state == 'done' else 'will resume'}")
            if dry:
                return
            for path, address in self._bundle.uploads.items():
                copied = transfer.push(path, address, overwrite=False).copied
                say(f"{path} {'is uploaded to' if copied else 'was already at'} {address}")
            if workspace and request.redo:  # Once and here: a pod would redo it on each restart.
                with workspace.owned():
                    open_run(job, hashes, workspace, request.redo, None)
        for old in ended:
            self._workloads.delete(old)
        self._workloads.create(self.objects)

    def _defaults(self) -> dict[str, Any]:
        """What the chart looks up by itself when Helm installs it."""
        settings, output = self.platform.settings, self._request.job.output or ""
        return {
            "output": output if is_s3(output) else f"{settings['runs']}/{self._request.name}",
            "image": {key: settings[key] for key in ("registry", "tag")},
            "imagePullSecrets": [*filter(None, settings["imagePullSecrets"].split(","))],
            **{key: settings[key] for key in ("storeSecret", "apiKeySecret", "hubTokenSecret")},
        }

    def _ended_namesakes(self) -> list[Object]:
        """Raise if a live job has this one's name or output."""
        ended = []
        for job in self._workloads.find_all():
            name = name_of(job)
            if name != self._request.name and output_of(job) != self.output:
                continue
            if status_of(self._workloads, job)[0].exit_code is None:
                raise InputError(
                    f"The job {name} has not ended, and writes to {output_of(job)}. Wait for it, "
                    f"run `refine cancel {name}`, or give another --name and --output."
                )
            ended += [job] if name == self._request.name else []
        return ended


def _read_values(path: Path) -> dict[str, Any]:
    values = read_yaml(path) or {}
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no values for the chart. Write lines such as `queue: a`.")
    for key, instead in _OWN_VALUES.items():
        if key in values:
            raise InputError(f"{path}: `{key}` is for Helm. With `refine submit`, use {instead}.")
    return values
