"""Each step's metrics, on their way to the logs, the progress line and the trackers."""

from pathlib import Path
from typing import Any

from refine_core.telemetry import meter
from refine_core.telemetry.progress import Progress
from refine_core.training.evaluation import Evaluation
from refine_core.training.logs import gauges
from refine_core.training.logs.history import History
from refine_core.training.logs.trackers import Trackers
from refine_core.training.setup import Setup


class MetricsLogger:
    def __init__(self, setup: Setup, step: int, steps: int, checkpoint: Path | None) -> None:
        context = setup.context
        self.step = step
        """The count of steps that are done."""
        self.history = History(context.folder, checkpoint, context.ranks.leads)
        self.trackers = Trackers(context, setup.settings, setup.model)
        self.progress = Progress(f"{context.stage} steps", steps, step)
        meter.record("step", step)
        meter.record("nonfinite_loss", 0)

    def record(self, metrics: dict[str, Any]) -> None:
        """Count one more step."""
        self.step += 1
        self.history.unlogged.append(metrics)
        meter.record("step", self.step)
        gauges.export(metrics, "train")
        shown = "reward" if metrics.get("reward") is not None else "loss"
        self.progress.advance(1, f"{shown} {metrics[shown]:.3f}")

    def write(self, evaluation: Evaluation | None) -> None:
        """Write one line for the steps since the last one."""
        if evaluation:
            gauges.export(evaluation.metrics, "eval")
        self.history.log(self.step, evaluation)
        self.trackers.log(self.step, self.history.last)
