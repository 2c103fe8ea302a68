"""The stage runner: a parent without torch, which owns signals and, on node 0, run.json."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial, reduce
from importlib.metadata import version
from operator import getitem
from pathlib import Path
from typing import Any

from refine_core.audit.gates import enforce
from refine_core.audit.report.folder import update_gates
from refine_core.config.job import Job
from refine_core.config.ranks import reserve_port
from refine_core.context import Summary
from refine_core.data.remarks import keeping_remarks
from refine_core.errors import GateError, InputError, RefineError, StoppedError
from refine_core.methods.registry import migrate_report, stages_of
from refine_core.retries import poll
from refine_core.runs import record, results
from refine_core.runs.audit_gauges import export_audit
from refine_core.runs.checks.checkup import check_job
from refine_core.runs.checks.findings import Findings, Target
from refine_core.runs.checks.preflight import (
    check_inputs,
    check_ranks,
    check_stage_names,
    location_of,
)
from refine_core.runs.jobs.pipelines import by_name
from refine_core.runs.launch.failures import Failure
from refine_core.runs.launch.launcher import launch
from refine_core.runs.launch.nodes import Message, Nodes
from refine_core.runs.launch.placement import Placement
from refine_core.runs.launch.watchdog import Watchdog, watching
from refine_core.runs.launch.workers import Order
from refine_core.runs.record import RunRecord, StageRecord, StoredWork
from refine_core.runs.redo import Redo, stage_of
from refine_core.runs.stored import open_run
from refine_core.signals import Grace, stop_on_sigterm
from refine_core.stages.base import Stage, is_own_audit
from refine_core.storage.files import locked
from refine_core.storage.journal import JOURNALS
from refine_core.storage.workspace import Workspace
from refine_core.telemetry import life
from refine_core.telemetry.exporter import Exporter, exporting
from refine_core.telemetry.progress import duration
from refine_core.training.backends.zero_config import Zero

logger = logging.getLogger(__name__)

_SHARED_FOLDER_SECONDS = 5
_LOOK_EVERY_SECONDS = 5


def run_job(
    job: Job, *, stage: str | None = None, redo: str | None = None, nproc: int | None = None
) -> Path:
    """What the public `run_job` does with a job that is loaded."""
    with stop_on_sigterm(), exporting(job.name) as exporter:
        with _failure_scraped(exporter), watching():
            check_stage_names(job, stage, stage_of(redo))
            nodes = Nodes(place := Placement.find(nproc))
        # The scrape comes before the other nodes end, since a cluster may then delete this one.
        scraped = nullcontext() if place.node else _failure_scraped(exporter)
        # The inner stop lets the other nodes be told that it was one.
        with nodes.joined(), stop_on_sigterm(), scraped:
            with watching(f"node {place.node}" if place.nodes > 1 else "the runner") as watchdog:
                folder = _run(job, stage, redo, nodes, exporter, watchdog)
            if not place.node:
                exporter.await_scrape()
    return folder


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Watch and export the checks of a job that is too faulty to reach `run_job`."""
    with exporting(name) as exporter, _failure_scraped(exporter), watching():
        yield


def _run(
    job: Job,
    stage: str | None,
    redo: str | None,
    nodes: Nodes,
    exporter: Exporter,
    watchdog: Watchdog,
) -> Path:
    place = nodes.place
    workspace, inputs = _checked(job, place, stage, redo)
    plan = job.model_dump(mode="json") | {f"the content of {k}": v for k, v in inputs.items()}
    plan |= {"PET_NNODES": place.nodes, "--nproc": place.per_node}
    plan |= {"Refine's version": version("refine-core")}
    plan |= {"deepspeed": job.deepspeed and Zero.load(job.deepspeed).config}
    runner = _Runner(job, workspace, nodes, exporter, watchdog)
    if place.node:
        runner.follow(plan)
    else:
        _compare_plans(nodes, plan)
        with workspace.owned():
            runner.lead(open_run(job, inputs, workspace, Redo.of(redo, job), stage), stage)
    return workspace.folder


def _checked(
    job: Job, place: Placement, stage: str | None, redo: str | None
) -> tuple[Workspace, dict[str, str]]:
    """Node 0 checks all. The others find only what they must agree with it on."""
    if place.node:
        check_ranks(job, place.ranks, stage)
        with keeping_remarks():
            return Workspace.for_output(location_of(job), place.node), check_inputs(job).hashes
    target = Target("now", place.ranks, place.per_node, only=stage, redo=redo)
    checked = check_job(job, location_of(job), target, Findings())
    assert checked.workspace
    return checked.workspace, checked.hashes


def _is_final(error: BaseException) -> bool:
    """Whether a cluster ends the job on this error, and does not restart it."""
    return isinstance(error, Exception) and getattr(error, "exit_code", 1) < 128


@contextmanager
def _failure_scraped(exporter: Exporter) -> Iterator[None]:
    try:
        yield
    except (RefineError, OSError) as error:
        if _is_final(error):
            if not isinstance(error, GateError) and not exporter.is_set("stage_failed"):
                exporter.record("", "stage_failed", 1)
            exporter.await_scrape()
        raise


@life.own_limit()
def _next_message(nodes: Nodes) -> Message | None:
    """The sender has a watchdog of its own, and the heartbeat shows if it is lost."""
    return nodes.receive()


@contextmanager
def _noting_new_work(exporter: Exporter, is_stored: Callable[[], bool]) -> Iterator[None]:
    """It looks in the store, since any rank on any node may be the first to put work there."""
    ended = threading.Event()

    def look() -> bool:
        with suppress(RefineError, OSError):  # The stage itself reports a store that fails.
            if not (ended.is_set() or exporter.has_stored) and is_stored():
                exporter.has_stored = True
        return ended.is_set() or exporter.has_stored

    if exporter.is_on:
        keep_looking = partial(poll, look, longest_pause=_LOOK_EVERY_SECONDS)
        threading.Thread(target=keep_looking, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _export_stage(
    exporter: Exporter, name: str, stage: StageRecord, for_good: bool = False
) -> None:
    """`for_good` is whether it has just failed in a way that no restart mends."""
    exporter.record(name, "stage_running", stage.state == "running")
    exporter.record(name, "stage_done", stage.state == "done")
    exporter.record(name, "stage_failed", for_good)
    exporter.record(name, "restarts", max(0, stage.starts - 1))
    for key, value in stage.summary.items():
        if isinstance(value, int):
            exporter.record(name, "stage_result", value, key)


def _compare_plans(nodes: Nodes, plan: dict[str, Any]) -> None:
    unheard = nodes.followers
    while unheard and (message := _next_message(nodes)):
        if message["kind"] == "end":
            raise Failure(**message["failure"]).error()
        unheard.discard(message["node"])
        if differing := [key for key in plan if message["plan"].get(key) != plan[key]]:
            raise InputError(
                f"Node {message['node']} differs from node 0 in {', '.join(differing)}. "
                "Run the same command on the same files on every node."
            )


class _Runner:
    def __init__(
        self, job: Job, workspace: Workspace, nodes: Nodes, exporter: Exporter, watchdog: Watchdog
    ) -> None:
        self._watchdog = watchdog
        self._workspace, self._nodes, self._exporter = workspace, nodes, exporter
        self._grace = Grace(job.checkpoint.grace_seconds, workspace.announce_stop)
        self._failure: Failure | None = None
        self._stages = stages_of(job)

    def lead(self, run: RunRecord, only: str | None) -> None:
        stages = self._stages
        done_before = sum(state.state == "done" for state in run.stages.values())
        for name, state in run.stages.items():
            _export_stage(self._exporter, name, state)
        for number, stage in enumerate(stages, start=1):
            if only in (None, stage.name):
                if self._failure or self._grace.requested:
                    raise self._failure.error() if self._failure else StoppedError()
                self._watchdog.stage = stage.name
                done = run.stages[stage.name].state == "done"
                logger.info(
                    f"[{number}/{len(stages)}] {stage.name}{': already done' if done else ''}"
                )
                if not done:
                    self._record_stage(run, stage, done_before)
                self._workspace.store.delete(f"{stage.name}/{JOURNALS}")
                results.tidy(self._workspace, stage.name)
            if is_own_audit(stage.name) or stage is stages[-1]:
                self._decide_gates(run, stage.name, only)

    def _decide_gates(self, run: RunRecord, audit: str, only: str | None) -> None:
        """One that fails in the middle of a pipeline spares it the stages that follow."""
        self._workspace.pull(record.FILE)
        if run.stages[audit].state != "done":
            return
        gates: Any = reduce(getitem, [*audit.split("."), "gates"], by_name(run.job))
        report = update_gates(self._workspace, audit, gates, migrate_report)
        export_audit(self._exporter, audit, report)
        names = [*run.stages]
        try:
            enforce(report.gates if audit in names[: names.index(only or names[-1]) + 1] else ())
        except GateError as error:
            error.stage = audit
            if is_own_audit(audit):
                error.args = (f"{audit}: {error}\nThe run goes no further until it passes.",)
            raise

    def _record_stage(self, run: RunRecord, stage: Stage[Any], done_before: int) -> None:
        workspace, name = self._workspace, stage.name
        state, started = run.stages[name], time.monotonic()
        earlier, exporter = state.seconds, self._exporter
        stored = partial(StoredWork.find, name, workspace.store, done_before)

        def write(now: record.State, error: str | None = None, for_good: bool = False) -> None:
            state.state, state.error = now, error
            if for_good:  # The job ends, so the next start is the user's own and no restart.
                state.work = None
            _export_stage(exporter, name, state, for_good)
            state.seconds = round(earlier + time.monotonic() - started, 1)
            run.write(workspace)

        try:
            last_has_stored = state.count_start(name, at_start := stored())
            write("running")
            if last_has_stored:  # Only once it is recorded, or each later start would say so too.
                exporter.has_stored = True
            noting = _noting_new_work(exporter, lambda: stored().exceeds(at_start))
            with self._grace.running(), noting:
                state.summary = self._run_stage(run, stage)
                results.publish(workspace, name, state.summary)
                write("done")
                exporter.has_stored = True
        except (RefineError, OSError, KeyboardInterrupt) as error:
            is_stop = isinstance(error, StoppedError | KeyboardInterrupt)
            ending = ("stopped",) if is_stop else ("failed", str(error), _is_final(error))
            workspace.try_briefly(partial(write, *ending))
            self._name_local_work(error, name, state.token)
            raise
        logger.info(f"{name}: done in {duration(state.seconds)}")

    def _run_stage(self, run: RunRecord, stage: Stage[Any]) -> Summary:
        workspace, token = self._workspace, run.stages[stage.name].token
        workspace.prepare(stage.name, token)
        if (summary := results.unpublished(workspace, stage.name)) is not None:
            logger.info(f"{stage.name}: finished on this machine before, and only to be uploaded")
            return summary
        port = reserve_port() if stage.distributed and self._nodes.place.ranks > 1 else 0
        inputs = run.inputs_up_to(stage.name, self._stages)
        order = Order(
            stage.name, run.job, workspace.store.uri(), token, workspace.claim, port, inputs
        )
        self._nodes.send("stage", order=asdict(order))
        summary, self._failure = launch(
            order, self._nodes, workspace.lock, self._grace, self._exporter, self._watchdog
        )
        if summary is None:
            assert self._failure
            raise self._failure.error()
        return summary

    def _name_local_work(self, error: BaseException, stage: str, token: str) -> None:
        held = results.local_work(self._workspace, stage, token)
        if held and isinstance(error, RefineError) and not _is_final(error):
            logger.info(f"This machine holds {' and '.join(held)}. A run here resumes from it.")

    def follow(self, plan: dict[str, Any]) -> None:
        """Run the stages that node 0 orders, until it says how the run has ended."""
        workspace, nodes, last = self._workspace, self._nodes, None
        with locked(workspace.folder) if workspace.is_remote else nullcontext() as lock:
            nodes.send("ready", plan=plan)
            try:
                while message := _next_message(nodes):
                    if message["kind"] == "end" and message["failure"]:
                        raise Failure(**message["failure"]).error()
                    if message["kind"] in ("stage", "end") and last and workspace.is_remote:
                        results.tidy(workspace, last.stage)
                    if message["kind"] == "end":
                        return
                    if message["kind"] == "stage":
                        self._run_order(last := Order(**message["order"]), lock)
            except RefineError as error:
                if last:
                    self._name_local_work(error, last.stage, last.token)
                raise

    def _run_order(self, order: Order, lock: int | None) -> None:
        self._watchdog.stage = order.stage
        self._check_shared(order)
        logger.info(f"{order.stage}: {'running' if order.port else 'waiting for node 0'}")
        self._workspace.prepare(order.stage, order.token)
        with self._grace.running():
            _, failure = launch(
                order, self._nodes, lock, self._grace, self._exporter, self._watchdog
            )
        self._nodes.send("outcome", failure=failure and vars(failure))

    def _check_shared(self, order: Order) -> None:
        """A network file system may show node 0's write a little late."""
        store, token = self._workspace.store, order.token.encode()
        if not poll(lambda: token in (store.read(record.FILE) or b""), _SHARED_FOLDER_SECONDS):
            raise InputError(
                f"Node {self._nodes.place.node} does not see node 0's files in {store.uri()}. "
                "Give an s3:// output on one server, or a folder that all nodes share."
            )
