"""The lines of metrics.jsonl, sent on through transformers' own integrations."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from transformers import TrainerState
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from refine_core.config.training import Training
from refine_core.context import Context
from refine_core.storage.files import read_jsonl, remove

logger = logging.getLogger(__name__)

_TAG = "refine.stage"


@dataclass(frozen=True)
class _Arguments:
    """All that the integrations read of a `TrainingArguments`."""

    run_name: str
    output_dir: str
    values: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return self.values

    def to_json_string(self) -> str:
        return json.dumps(self.values, indent=2)


class Trackers:
    """Each stage is one run of a tracker, also across resumes. Its faults stop no training."""

    def __init__(self, context: Context[Any], settings: Training, model: Any) -> None:
        self._context, self._model, job = context, model, context.job
        # The stage's rewards may hold a judge's address, which is not for a tracker.
        values = settings.model_dump(mode="json", exclude={"rewards"}) | {"seed": job.seed}
        self._arguments = _Arguments(f"{job.name}/{context.stage}", str(context.folder), values)
        self._callbacks: dict[str, Any] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """They are closed last, when a stop has saved its checkpoint."""
        self._start()
        is_done = False
        try:
            yield
            is_done = True
        finally:
            self._close(is_done)

    def _start(self) -> None:
        context = self._context
        if not (context.job.report_to and context.ranks.leads):
            return
        stages = json.loads(context.workspace.store.read("run.json") or "{}").get("stages", {})
        token = stages.get(context.stage, {}).get("token", "")
        prepare = {
            "tensorboard": self._new_folder,
            "wandb": self._name_run,
            "mlflow": self._find_run,
        }
        for name in dict.fromkeys(context.job.report_to):
            with self._guarded(name):
                prepare[name](token)
                self._callbacks[name] = callback = INTEGRATION_TO_CALLBACK[name]()
                callback.on_train_begin(self._arguments, TrainerState(), None, model=self._model)
        if "tensorboard" in self._callbacks:
            for line in read_jsonl(context.folder / "metrics.jsonl"):
                self._send("tensorboard", line.pop("step"), line)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        for name in [*self._callbacks]:
            self._send(name, step, values)

    def _close(self, is_done: bool) -> None:
        for name, callback in [*self._callbacks.items()]:
            with self._guarded(name):
                if name == "wandb":
                    import wandb

                    wandb.finish(exit_code=int(not is_done))
                elif name == "mlflow":
                    import mlflow

                    mlflow.flush_async_logging()
                    mlflow.end_run("FINISHED" if is_done else "KILLED")
                else:
                    callback.on_train_end(self._arguments, TrainerState(), None)
        self._callbacks.clear()

    def _send(self, name: str, step: int, values: Mapping[str, Any]) -> None:
        known = {key: value for key, value in values.items() if value is not None}
        with self._guarded(name):
            state = TrainerState(global_step=step)
            self._callbacks[name].on_log(self._arguments, state, None, logs=known)

    def _new_folder(self, token: str) -> None:
        """Its files are written anew from the stage's log, so no step is in them twice."""
        remove(folder := self._context.folder / "tensorboard")
        os.environ["TENSORBOARD_LOGGING_DIR"] = str(folder)

    def _name_run(self, token: str) -> None:
        os.environ |= {"WANDB_RUN_ID": token, "WANDB_RESUME": "allow"}
        os.environ.setdefault("WANDB_PROJECT", "refine")
        if not os.access(".", os.W_OK):  # As in a pod.
            os.environ.setdefault("WANDB_DIR", tempfile.gettempdir())
        os.environ.setdefault("WANDB_RUN_GROUP", self._context.job.name)

    def _find_run(self, token: str) -> None:
        import mlflow

        # By default it would hold up a stage for minutes over a server that is away.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "refine"))
        begun: Any = mlflow.search_runs(
            filter_string=f"tags.`{_TAG}` = '{token}'", output_format="list"
        )
        if begun:
            mlflow.start_run(begun[0].info.run_id)
            # A parameter cannot be changed, though a path or the number of ranks may have.
            os.environ["MLFLOW_MAX_LOG_PARAMS"] = "0"
        else:
            mlflow.start_run(run_name=self._arguments.run_name, tags={_TAG: token})

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The libraries have no common base class for their errors.
            self._callbacks.pop(name, None)
            cause = str(error).partition("\n")[0]
            logger.warning(
                f"report_to: {name} has failed, and gets no more of this stage's metrics: {cause}"
            )
