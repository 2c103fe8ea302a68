"""The training loop of every stage: SFT, GRPO, PPO and the methods that are built on them."""

import logging
import math
import random
import signal
import time
from functools import partial
from typing import Any, NoReturn

from transformers import set_seed

from refine_core.context import Summary
from refine_core.distributed import Interrupted
from refine_core.errors import RefineError
from refine_core.signals import handling
from refine_core.storage.journal import JOURNALS
from refine_core.telemetry import meter
from refine_core.training.algorithms.base import Algorithm
from refine_core.training.best import Best
from refine_core.training.checkpoints.manager import CheckpointManager
from refine_core.training.evaluation import Evaluator
from refine_core.training.export import export_model
from refine_core.training.logs.history import merged, summed
from refine_core.training.logs.logger import MetricsLogger
from refine_core.training.setup import Setup
from refine_core.training.sources.base import BatchSource, R, Update

_logger = logging.getLogger(__name__)


def train_step(
    step: int, setup: Setup, source: BatchSource[R], algorithm: Algorithm[R]
) -> dict[str, Any]:
    """Train on one batch, and return its metrics."""
    backend, rank_group = setup.backend, setup.rank_group

    def train_on(update: Update[R]) -> dict[str, float]:
        parts = []
        for rows in backend.accumulate(update.share_of(rank_group.ranks)):
            with setup.spec.autocast():
                loss = algorithm.loss(backend.wrapped, rows, update.normalizers)
            backend.backward(loss.value)
            parts.append({"loss": loss.value.detach(), **loss.metrics})
            meter.add("tokens_total", sum(row.tokens for row in rows), "trained")
            meter.made_progress()
            del loss  # Its graph would fragment the memory of the next pass.
        grad_norm, learning_rate = backend.step()
        totals = summed(rank_group.gather(summed(parts)))
        if not math.isfinite(totals["loss"] + grad_norm):
            raise _DivergedError
        return totals | {"grad_norm": grad_norm, "learning_rate": learning_rate}

    backend.model.eval()
    batch = source.next_batch(step)
    backend.model.train()
    updates = [source.meanwhile(partial(train_on, update)) for update in batch.updates]
    return merged(updates) | {**batch.metrics}


def train(
    setup: Setup, source: BatchSource[R], algorithm: Algorithm[R], evaluator: Evaluator | None
) -> Summary:
    """Resume or start, train to the end or to a stop, and export to the stage's `model/`."""
    run = _Run(setup, source, evaluator)
    logger, checkpoints = run.logger, run.checkpoints
    with handling(signal.SIGTERM, setup.rank_group.request_stop), logger.trackers.running():
        try:
            with logger.progress, meter.phase("update"):
                run.log_if_due()  # A stop may have cut the last evaluation short.
                for step in range(logger.step, source.steps):
                    checkpoints.save_if_due(step)
                    run.seed("step")
                    started = time.perf_counter()
                    metrics = train_step(step, setup, source, algorithm)
                    if source.logs_step_time:
                        metrics["step_time"] = time.perf_counter() - started
                    logger.record(metrics)
                    setup.rank_group.may_stop = logger.step % source.stride == 0
                    run.log_if_due()
                source.finish()
            with meter.phase("export"):
                export_model(setup, run.best)
        except Interrupted:
            checkpoints.stop(logger.step)
        except _DivergedError:
            run.report_divergence()
        except BaseException:
            checkpoints.saver.abandon()
            raise
        # The export makes up for a checkpoint that did not reach the store.
        if failure := checkpoints.saver.settle():
            _logger.warning(str(failure))
        setup.rank_group.close()
    return run.summary()


class _DivergedError(Exception):
    pass


class _Run:
    """The loop's state, as the newest checkpoint left it."""

    def __init__(self, setup: Setup, source: BatchSource[Any], evaluator: Evaluator | None) -> None:
        self._setup, self._steps, self._evaluator = setup, source.steps, evaluator
        self.checkpoints = CheckpointManager(setup, source.stride)
        self.best = Best(setup, source.steps) if evaluator and evaluator.keep_best else None
        parts: list[Any] = [setup.backend, source, *([self.best] if self.best else [])]
        if folder := self.checkpoints.resume_from:
            for part in parts:
                part.load(folder)
        self.logger = MetricsLogger(setup, self.checkpoints.saved, source.steps, folder)
        self.checkpoints.parts = [*parts, self.logger.history]

    def seed(self, purpose: str) -> None:
        """For dropout and users' rewards. So no random state has to be stored, on any rank."""
        context = self._setup.context
        name = f"{context.job.seed}/{purpose}/{self.logger.step}/{context.ranks.rank}"
        set_seed(random.Random(name).getrandbits(32))

    def log_if_due(self) -> None:
        step, how, evaluator = self.logger.step, self._setup.settings, self._evaluator
        is_check = bool(evaluator and step in evaluator.checks)
        evaluates = is_check or step % how.eval_steps == 0 or step == self._steps
        if not self.logger.history.unlogged or not (evaluates or step % how.logging_steps == 0):
            return
        evaluation = None
        if evaluator and evaluates:
            self._setup.model.eval()
            self.seed("evaluation")
            with meter.phase("evaluate"):
                evaluation = evaluator.evaluate(step)
            if self.best and is_check:
                self.best.consider(step, evaluation.score, evaluation.metrics)
        self.logger.write(evaluation)

    def report_divergence(self) -> NoReturn:
        context = self._setup.context
        stage, saved = context.stage, self.checkpoints.saved
        meter.record("nonfinite_loss", 1)
        self.checkpoints.saver.settle()
        holds_work = saved or context.workspace.store.list(f"{stage}/{JOURNALS}")
        raise RefineError(
            f"{stage}: the loss or its gradient at step {self.logger.step + 1} is not a number. "
            f"Lower {stage}.learning_rate, or set precision to fp32"
            + (f", and give --redo {stage}." if holds_work else ".")
            + (f" The checkpoint of step {saved} is intact." if saved else "")
        ) from None

    def summary(self) -> Summary:
        final = {k: v for k, v in self.logger.history.last.items() if k.startswith("eval_")}
        if (best := self.best) and best.step:
            final = {"best_step": best.step} | {f"eval_{k}": v for k, v in best.metrics.items()}
        return {"steps": self.logger.step, **final}
