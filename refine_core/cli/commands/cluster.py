"""`refine submit`, `status`, `logs` and `cancel`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
import yaml

from refine_core.cli.options import (
    JobFile,
    Namespace,
    Overrides,
    PlatformName,
    Redo,
)
from refine_core.cli.rows import print_rows
from refine_core.cluster.connection import Cluster, NoClusterError
from refine_core.cluster.platform import DEFAULT
from refine_core.cluster.status import age, diagnose, node_of
from refine_core.cluster.submit import Request, Submission
from refine_core.cluster.watch import Logs, last_line, status_of
from refine_core.cluster.workloads import Workloads, name_of, output_of
from refine_core.errors import InputError
from refine_core.runs.jobs.loading import load_job
from refine_core.storage.mirror import is_s3
from refine_core.telemetry.progress import duration

logger = logging.getLogger(__name__)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A submitted or installed job.")]


def submit(
    job: JobFile,
    name: Annotated[str | None, typer.Option(help="In place of the job's own name.")] = None,
    output: Annotated[
        str | None, typer.Option(help="s3://BUCKET/PATH, in place of the job's or the platform's.")
    ] = None,
    overrides: Overrides = None,
    redo: Redo = None,
    launcher: Annotated[
        Literal["pytorchjob", "trainjob", "job"] | None,
        typer.Option(help="pytorchjob by default. `job` needs no operator."),
    ] = None,
    values: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Values for charts/refine-job.")
    ] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="FILE", help="A further text file that the job reads."),
    ] = None,
    check_data: Annotated[
        bool, typer.Option(help="Run `refine check` on this machine first.")
    ] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, print the manifests, and change nothing.")
    ] = False,
    namespace: Namespace = None,
    platform: PlatformName = None,
) -> None:
    """Check a job, upload its local files, and run or resume it on a cluster."""
    loaded = load_job(job, overrides or [])
    if output and not is_s3(output):
        raise InputError(f"A pod's folders end with it, so {output} would be lost. Give s3://...")
    given = {"launcher": launcher, "platform": platform, "output": output}
    chosen = {key: value for key, value in given.items() if value}
    name = name or loaded.name
    request = Request(loaded, name, values or [], chosen, files or [], redo, check_data)
    cluster = None
    try:
        namespace = (cluster := Cluster(namespace)).namespace
    except NoClusterError as error:
        if not dry_run:
            raise
        logger.warning(
            f"{error}\nSo these manifests have the platform's defaults, and no cluster's approval."
        )
    submission = Submission(cluster, namespace or "default", request)
    submission.run(dry_run)
    if dry_run:
        print(yaml.safe_dump_all(submission.objects, sort_keys=False, allow_unicode=True), end="")
        return
    where = f"--namespace {namespace}"
    other = "" if submission.platform_name == DEFAULT else f" --platform {submission.platform_name}"
    logger.info(
        f"Submitted as a {submission.workload['kind']}, to be stored at {submission.output}.\n"
        f"  refine logs -f {name} {where}\n"
        f"  refine data pull {shlex.quote(f'{submission.output}/audit')} audit {where}{other}"
    )
    print(name)


def status(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Without it, all jobs are listed.")
    ] = None,
    namespace: Namespace = None,
) -> None:
    """Say what a job on a cluster is doing, or why it waits or has failed."""
    workloads = Workloads(Cluster(namespace))
    if name is None:
        rows, warnings = [["NAME", "STATE", "AGE", "OUTPUT"]], workloads.warnings()
        for job in workloads.find_all():
            state = diagnose(job, workloads.pods_of(job), warnings).state
            rows.append([name_of(job), state, duration(age(job)), output_of(job)])
        return print_rows(rows)
    found, pods = status_of(workloads, job := workloads.find(name))
    print(f"{name}: {found.state}")
    if detail := found.reason or (found.state == "Running" and last_line(workloads.cluster, pods)):
        print(detail)
    print(f"\n{job['kind']} {job['metadata']['name']}, stored at {output_of(job)}")
    rows = [
        [
            f"node {node_of(pod)}",
            pod["metadata"]["name"],
            pod["status"]["phase"],
            duration(age(pod)),
        ]
        for pod in sorted(pods, key=node_of)
    ]
    return print_rows(rows)


def logs(
    name: Name,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Go on until the job ends, and exit with its code."),
    ] = False,
    node: Annotated[int, typer.Option(min=0, help="Whose log; node 0 shows the progress.")] = 0,
    namespace: Namespace = None,
) -> None:
    """Print the log of a job on a cluster."""
    reader = Logs(Workloads(Cluster(namespace)), name, node)
    if not follow:
        return reader.show()
    ended = reader.follow()
    logger.info(f"{name}: {ended.state}. {ended.reason}".rstrip())
    raise typer.Exit(ended.exit_code or 0)


def cancel(name: Name, namespace: Namespace = None) -> None:
    """Stop a job on a cluster, and remove it. Its run stays in the store."""
    workloads = Workloads(cluster := Cluster(namespace))
    last = workloads.find(name)
    for job in workloads.find_all(name):
        workloads.delete(job)
    logger.info(
        f"{name} is removed. Its run stays at {output_of(last)}: submit it again to resume."
    )
    if "meta.helm.sh/release-name" in last["metadata"]["annotations"]:
        logger.info(
            f"Helm still lists it. Run: helm uninstall {name} --namespace {cluster.namespace}"
        )
