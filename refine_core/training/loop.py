"""Running a trainer to its end or to a stop, and exporting its model."""

import signal
from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback

from refine_core.context import Summary
from refine_core.distributed import Interrupted
from refine_core.signals import handling
from refine_core.telemetry import meter
from refine_core.telemetry.progress import warn
from refine_core.training import zero
from refine_core.training.best import Best
from refine_core.training.export import export_model
from refine_core.training.history import Evaluation
from refine_core.training.monitor import Course, Monitor
from refine_core.training.setup import Setup


def train_and_export(
    setup: Setup,
    trainer: Any,
    evaluate: Callable[[], Evaluation] | None,
    course: Course | None = None,
    best: Best | None = None,
) -> Summary:
    monitor = Monitor(setup, trainer, evaluate, course or Course())
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(monitor)
    with handling(signal.SIGTERM, setup.rank_group.request_stop), monitor.trackers.running():
        try:
            deepspeed = zero.settings_of(setup.context.job.deepspeed)
            with monitor.progress, deepspeed, meter.phase("update"):
                trainer.train(monitor.resume_from and str(monitor.resume_from))
            with meter.phase("export"):
                # Without the trainer's autocast, so that the export is checked in fp32.
                model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
                export_model(setup, model, best)
        except Interrupted:
            monitor.stop()
        except BaseException:
            monitor.saver.abandon()
            raise
        # The export makes up for a checkpoint that did not reach the store.
        if failure := monitor.saver.settle():
            warn(str(failure))
        setup.rank_group.close()
    final = {k: v for k, v in monitor.history.last.items() if k.startswith("eval_")}
    if best and best.step:
        final = {"best_step": best.step} | {f"eval_{k}": v for k, v in best.metrics.items()}
    return {"steps": monitor.step, **final}
