"""Training with vLLM in this process, which spares its imports, and starting its server."""

import atexit
import gc
import os
import signal
import subprocess
from contextlib import contextmanager
from unittest import mock

import pytest

from refine_core.rollouts.sync.colocated import stop_vllm
from refine_core.training import trainer
from refine_core.training.algorithms.base import LOGPROB_GAP
from tests.helpers import REFINE, lines, refine, sets
from tests.kube import until
from tests.training import tools

LARGEST_GAP = 1e-3
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def engines():
    """Those that start within the block. None outlives it, however a run ends."""
    import vllm

    started, start = [], vllm.LLM

    def noting(**settings):
        started.append(start(**settings))
        return started[-1]

    # Full garbage collections are most of the time that a tiny engine takes to start and stop.
    quick = mock.patch.object(gc, "collect", lambda *_: 0)
    gc.collect()
    with mock.patch.dict(os.environ), mock.patch.object(vllm, "LLM", noting), quick:
        try:
            yield started
        finally:
            atexit.unregister(stop_vllm)
            for engine in started:
                stop_vllm(engine)


def train(method, folder, model, job=None, **settings):
    """Return the logged steps."""
    job = {"model": model, "engine": "vllm", "checkpoint": {"every_steps": 2}} | (job or {})
    defaults = {"reward": "low_bytes", "learning_rate": 1e-2, "max_steps": 3, "eval_size": 0}
    with engines():
        getattr(tools, method)(folder, job=job, **defaults | settings)
    return history(folder / method)


def on_two_ranks(method, folder, model, job=(), **settings):
    """The one held-out problem leaves the first rank nothing to sample."""
    own = {"rewards": f"{tools.REWARDS}:mean_id", "learning_rate": 1e-2, "max_steps": 3}
    own |= {"batch_size": 8, "max_completion_length": 8, "eval_size": 1} | settings
    changes = [f"model={model}", "engine=vllm", "precision=fp32", *job]
    changes += [f"{method}.{name}={value}" for name, value in own.items()]
    where = ["--stage", method, "--output", folder, "--nproc", 2]
    refine("run", f"jobs/smoke/{method}.yaml", *where, *sets(*changes))
    logged = history(folder / method)
    assert "eval_reward" in logged[-1]
    assert min(row["grad_norm"] for row in logged) > 0
    return logged


class Killed(BaseException):
    pass


def stop_after(step, *arguments, **settings):
    train_step = trainer.train_step

    def dying(done, *rest):
        if done == step:
            raise Killed
        return train_step(done, *rest)

    with mock.patch.object(trainer, "train_step", dying), pytest.raises(Killed):
        train(*arguments, **settings)


@contextmanager
def serving(model, port, log, *flags, **variables):
    """`refine serve` on vLLM."""
    command = [*REFINE, "serve", model, "--name=mine", f"--port={port}", "--", *flags]
    command += ["--dtype=float32", "--max-model-len=1024", "--gpu-memory-utilization=0.2"]
    own = os.environ | {"REFINE_API_KEY": "", "VLLM_LOGGING_LEVEL": "INFO"} | variables
    with (
        log.open("wb") as file,
        subprocess.Popen(
            command, env=own, stdout=file, stderr=file, start_new_session=True
        ) as server,
    ):
        try:
            until(lambda: "startup complete" in log.read_text() or server.poll() is not None, 900)
            assert server.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def history(stage):
    rows = lines(stage / "metrics.jsonl")
    return [{name: value for name, value in row.items() if name != "step_time"} for row in rows]


def gaps(logged):
    return [row[f"{LOGPROB_GAP}/max"] for row in logged]


def rewards(logged):
    return [row["reward"] for row in logged]
