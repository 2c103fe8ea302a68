"""Every job's state, as metrics with the label `run`. A cancelled job has none."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import get_args

from prometheus_client.core import GaugeMetricFamily

from refine_core.cluster.connection import Object
from refine_core.cluster.controller.limits import Starts
from refine_core.cluster.status import State, diagnose, end_condition, gpus_of, has_ended
from refine_core.telemetry.catalog import PREFIX, Kind

JOBS = {
    "job_state": Kind("1 for the job's state, as `refine status` gives it.", ("state",)),
    "job_pods": Kind("Its pods that have a node and have not ended."),
    "job_gpus": Kind("The GPUs that those pods hold."),
    "job_vain_starts": Kind("Its last starts in a row that stored nothing new."),
    "job_submit_timestamp_seconds": Kind("When it was submitted."),
    "job_exit_code": Kind("Its exit code, once it has ended."),
    "job_end_timestamp_seconds": Kind("When it ended."),
}

Values = dict[tuple[str, ...], float]
"""By a metric's name, and then its own labels."""


def measure(job: Object, pods: Sequence[Object]) -> Values:
    status, gpu = diagnose(job, pods, []), job["metadata"]["annotations"]["refine/gpu-resource"]
    holding = [pod for pod in pods if pod["spec"].get("nodeName") and not has_ended(pod)]
    values: Values = {("job_state", state): state == status.state for state in get_args(State)}
    values["job_pods",] = len(holding)
    values["job_gpus",] = sum(gpus_of(pod, gpu) for pod in holding)
    values["job_vain_starts",] = Starts.of(job).count
    submitted = datetime.fromisoformat(job["metadata"]["creationTimestamp"])
    values["job_submit_timestamp_seconds",] = submitted.timestamp()
    if status.exit_code is not None:
        values["job_exit_code",] = status.exit_code
    if then := (end_condition(job) or {}).get("lastTransitionTime"):
        values["job_end_timestamp_seconds",] = datetime.fromisoformat(then).timestamp()
    return values


class Collector:
    def __init__(self) -> None:
        self.runs: dict[str, Values] = {}
        """Replace it whole: the server's thread reads it."""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(PREFIX + name, kind.help, labels=["run", *kind.labels])
            for name, kind in JOBS.items()
        }
        for run, values in self.runs.items():
            for (name, *labels), value in values.items():
                families[name].add_metric([run, *labels], value)
        return iter(families.values())
