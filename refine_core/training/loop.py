"""Running a trainer to its end or to a stop, and exporting its model."""

import signal
import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from transformers import PrinterCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from refine_core.signals import handling
from refine_core.stages import Summary
from refine_core.storage.files import new_folder
from refine_core.telemetry import meter
from refine_core.telemetry.progress import warn
from refine_core.training import zero
from refine_core.training.best import Best
from refine_core.training.history import Evaluation
from refine_core.training.monitor import Course, Monitor
from refine_core.training.setup import Setup
from refine_core.training.team import Interrupted
from refine_core.training.value_head import VALUE_HEAD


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
    with handling(signal.SIGTERM, setup.team.ask_to_stop), monitor.trackers.running():
        try:
            deepspeed = zero.settings_of(setup.context.job.deepspeed)
            with monitor.progress, deepspeed, meter.phase("update"):
                trainer.train(monitor.resume_from and str(monitor.resume_from))
            with meter.phase("export"):
                _export(setup, trainer.model, best)
        except Interrupted:
            monitor.stop()
        except BaseException:
            monitor.saver.abandon()
            raise
        # The export makes up for a checkpoint that did not reach the store.
        if failure := monitor.saver.settle():
            warn(str(failure))
        setup.team.disband()
    final = {k: v for k, v in monitor.history.last.items() if k.startswith("eval_")}
    if best and best.step:
        final = {"best_step": best.step} | {f"eval_{k}": v for k, v in best.metrics.items()}
    return {"steps": monitor.step, **final}


@torch.no_grad()
def _export(setup: Setup, trained: Any, best: Best | None) -> None:
    leads, model = setup.context.ranks.leads, trained
    if setup.zero:
        unset_hf_deepspeed_config()
        model = setup.load_trainable().float() if leads else None
        setup.team.gather(None)
        for name, weight in zero.trained_weights(trained, is_sharded=True):
            if model is not None:
                model.get_parameter(name).copy_(weight)
    if not leads:
        return
    if best:
        best.restore(model)
    if hasattr(model, VALUE_HEAD):
        delattr(model, VALUE_HEAD)
    if isinstance(model, PeftModel):
        with warnings.catch_warnings():  # Flan-T5's config calls them tied, though they never were.
            warnings.filterwarnings("ignore", ".*no longer tied after merging")
            model = model.float().merge_and_unload()
    # The trainer has brought their special tokens into line with the tokenizer's.
    model.config, model.generation_config = trained.config, trained.generation_config
    model.config.use_cache = True
    with new_folder(setup.context.folder / "model") as draft:
        model.save_pretrained(draft)
        setup.chat.tokenizer.save_pretrained(draft)
