"""The process that runs one rank of a stage, and writes back its outcome."""

import atexit
import gc
import importlib
import os
import sys
from functools import partial
from typing import Any

from refine_core.config.ranks import Ranks
from refine_core.context import Context, Summary
from refine_core.data.remarks import keeping_remarks
from refine_core.methods.registry import stages_of
from refine_core.runs.checks.preflight import file_digests, import_digests
from refine_core.runs.jobs.loading import parse_job
from refine_core.runs.launch.child import answer
from refine_core.runs.launch.diagnosis import explain
from refine_core.runs.launch.workers import Order
from refine_core.storage import recorded
from refine_core.storage.workspace import Workspace
from refine_core.telemetry import meter


def run_stage(order: Order, ranks: Ranks) -> Summary:
    job = parse_job(order.job, "the job")
    stages = stages_of(job)
    stage = next(stage for stage in stages if stage.name == order.stage)
    if stage.distributed:
        heavy = "training.trainer" if stage.settings else "generation.local"
        import_quickly(f"refine_core.{heavy}")
    workspace = Workspace.at(order.output, ranks.rank // ranks.per_node)
    workspace.claim = order.claim
    with keeping_remarks(), recorded.expecting(order.inputs):  # The runner has said the remarks.
        for key, digest in file_digests(job).items():
            recorded.verify(key, digest)
        for key, found in import_digests(job).items():
            recorded.verify(key, partial(str, found))
        return stage.run(Context(job, workspace, stage.name, ranks, stages))


def import_quickly(module: str) -> Any:
    """Half of the time to import torch and transformers goes to garbage collections in vain."""
    gc.disable()
    imported = importlib.import_module(module)
    gc.freeze()
    gc.enable()
    return imported


def _leave_group() -> None:
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()


def _work(order: dict[str, Any], ranks: dict[str, int], metrics: int | None) -> dict[str, Any]:
    try:
        with meter.sending(metrics, own := Ranks(**ranks)):
            return {"summary": run_stage(Order(**order), own)}
    except Exception as error:
        return {"failure": vars(explain(error, order["stage"]))}


if __name__ == "__main__":
    atexit.register(_leave_group)  # It runs last, since vLLM needs the group while it stops.
    if "failure" in answer(_work):
        os._exit(1)  # An orderly exit would wait for collectives that never end.
