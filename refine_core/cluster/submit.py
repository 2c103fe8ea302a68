"""Sending a job to a cluster. All that can be checked is checked before anything changes."""

import json
import logging
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from refine_core.cluster.bundle import Bundle
from refine_core.cluster.connection import Cluster, ForbiddenError, Object, program
from refine_core.cluster.keys.policies import fault_of
from refine_core.cluster.platform import DEFAULT, USUAL_SETTINGS, Platform
from refine_core.cluster.watch import status_of
from refine_core.cluster.workloads import (
    Workloads,
    name_of,
    nodes_of,
    output_of,
    ranks_of,
    workload_in,
)
from refine_core.config.job import Job
from refine_core.errors import InputError
from refine_core.runs.checks.checkup import Checked, check_job
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.preflight import check_ranks, check_stage_names
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.jobs.yaml_files import read_yaml
from refine_core.runs.redo import Redo, stage_of
from refine_core.runs.stored import open_run
from refine_core.storage import transfer
from refine_core.storage.mirror import is_s3
from refine_core.storage.workspace import Workspace

logger = logging.getLogger(__name__)

_CHART = (Path(__file__).parent / "chart").resolve()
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
    def __init__(self, cluster: Cluster | None, namespace: str, request: Request) -> None:
        """Without a cluster, it can only be checked and rendered."""
        self._request, self._cluster = request, cluster
        if not _NAME.fullmatch(request.name):
            raise InputError(
                f"{request.name!r} cannot be part of a pod's name. Give --name with at most 36 "
                "small letters, digits and hyphens, and a letter first."
            )
        check_stage_names(request.job, stage_of(request.redo))
        if request.redo and not request.checks_data:
            raise InputError("--redo has to read the data. Leave out --no-check-data.")
        self._layers = layers = [*map(_read_values, request.values), request.chosen]
        self.platform_name: str = self._value("platform") or DEFAULT
        self._platform = cluster and Platform(cluster, self.platform_name)
        self._settings = self._platform.settings if self._platform else USUAL_SETTINGS
        if self._platform and "digests" not in self._settings:
            raise InputError(
                f"The platform {self.platform_name!r} is from an earlier release, and cannot give "
                "a job its keys. Upgrade it with `helm upgrade`."
            )
        self._bundle = Bundle(request.job, self._settings["uploads"], request.checks_data)
        for path in request.files:
            self._bundle.add_file(path)
        text = yaml.safe_dump(self._bundle.job, sort_keys=False, allow_unicode=True)
        own = {"job": text, "files": self._bundle.files}
        self.objects = _render(request.name, namespace, [self._defaults(), *layers, own])
        self.workload = workload_in(self.objects)
        self.output = output_of(self.workload)
        if request.redo and not is_s3(self.output):
            raise InputError(f"--redo cannot reach {self.output} from here. Use an s3:// output.")
        self._check_key()

    def run(self, dry: bool) -> None:
        if not (self._cluster and self._platform):
            self._check(None)
            return
        request, workloads = self._request, Workloads(self._cluster)
        workloads.check(self.objects)
        ended = self._ended_namesakes(workloads)
        with self._platform.store():
            checked = self._check(self.output if is_s3(self.output) else None)
            for name, stage in checked.kept.items():
                logger.info(f"{name}: {'already done' if stage.state == 'done' else 'will resume'}")
            if dry:
                return
            for path, address in self._bundle.uploads.items():
                copied = transfer.push(path, address, overwrite=False).copied
                logger.info(f"{path} {'is uploaded to' if copied else 'was already at'} {address}")
            if checked.workspace and request.redo:
                redo = Redo.of(request.redo, request.job)
                with checked.workspace.owned():
                    open_run(self._as_sent(), checked.hashes, checked.workspace, redo, None)
        for old in ended:
            workloads.delete(old)
        workloads.create(self.objects)

    def _check(self, output: str | None) -> Checked:
        request, ranks = self._request, ranks_of(self.workload)
        if not request.checks_data:
            check_ranks(request.job, ranks)
            return Checked(Workspace.for_output(output) if output else None)
        target = Target(
            "on a cluster",
            ranks,
            ranks // nodes_of(self.workload),
            self._gpus(),
            _bytes(self._value("resources", "limits", "memory")),
            self._services(),
            redo=request.redo,
        )
        return check_job(request.job, output, target, Findings(), self._as_sent())

    def _check_key(self) -> None:
        """The issuer also refuses an output that overlaps another run, which only it looks for."""
        is_issued = self._settings.get("ownStore") == "true" and not self._value("storeSecret")
        if not (is_issued and is_s3(self.output)):
            return
        runs, uploads = self._settings["runs"], self._settings["uploads"]
        if fault := fault_of(self.output.rstrip("/"), runs, uploads):
            raise InputError(
                f"The platform gives no job a key for {self.output}: {fault}. Give an --output of "
                f"its own, such as {runs}/{self._request.name}."
            )

    def _services(self) -> tuple[str, ...]:
        with suppress(ForbiddenError):
            if cluster := self._cluster:
                found = cluster.call(cluster.core.list_namespaced_service)["items"]
                return tuple(service["metadata"]["name"] for service in found)
        return ()

    def _as_sent(self) -> Job:
        return parse_job(self._bundle.job | {"output": self.output}, "the job")

    def _value(self, *key: str) -> Any:
        """What the user's values give the chart for it."""
        found: list[Any] = self._layers
        for part in key:
            found = [each[part] for each in found if isinstance(each, dict) and part in each]
        return found[-1] if found else None

    def _defaults(self) -> dict[str, Any]:
        """What the chart looks up by itself when Helm installs it."""
        settings, output = defaultdict(str, self._settings), self._request.job.output or ""
        image = {"registry": settings["registry"], "tag": settings["tag"] or version("refine-core")}
        if not (self._value("image", "tag") or self._value("image", "digest")):
            name = self._value("image", "name") or ("refine-trainer" if self._gpus() else "refine")
            image["digest"] = json.loads(settings["digests"] or "{}").get(name, "")
        return {
            "output": output if is_s3(output) else f"{settings['runs']}/{self._request.name}",
            "image": image,
            "imagePullSecrets": [*filter(None, settings["imagePullSecrets"].split(","))],
        }

    def _gpus(self) -> int:
        given = self._value("gpusPerNode")
        return int(self._request.job.resources.gpus_per_node if given is None else given)

    def _ended_namesakes(self, workloads: Workloads) -> list[Object]:
        """Raise if a live job has this one's name or output."""
        ended = []
        for job in workloads.find_all():
            name = name_of(job)
            if name != self._request.name and output_of(job) != self.output:
                continue
            if status_of(workloads, job)[0].exit_code is None:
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


def _bytes(quantity: object) -> float | None:
    """Of a Kubernetes quantity, such as 8Gi."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kKMGT])(i?))?", str(quantity))):
        return None
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return float(found[1]) * float(1024 if found[3] else 1000) ** power


def _render(name: str, namespace: str, layers: Sequence[dict[str, Any]]) -> list[Object]:
    """Manifests from charts/refine-job, their one source. Later layers of values win."""
    command = [program("helm", "render a job's manifests"), "template", f"--namespace={namespace}"]
    with tempfile.TemporaryDirectory() as folder:
        for number, values in enumerate(layers):
            (file := Path(folder, f"{number}.yaml")).write_text(yaml.safe_dump(values))
            command.append(f"--values={file}")
        done = subprocess.run([*command, "--", name, _CHART], capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").partition("\n\nUse --debug")[0].strip()
        raise InputError(said.removeprefix("Error: ").rpartition("): ")[2])
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return [item for each in objects for item in each.get("items", [each])]
