"""Training with vLLM in this process, which spares its imports."""

import atexit
import gc
import os
from contextlib import contextmanager
from unittest import mock

from refine_core.training.overrides import stop_vllm

from refine_core.training.algorithms.base import LOGPROB_GAP
from tests.training import tools
from tests.training.test_resume import history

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


def gaps(logged):
    return [row[f"{LOGPROB_GAP}/max"] for row in logged]


def rewards(logged):
    return [row["reward"] for row in logged]
