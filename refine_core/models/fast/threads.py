"""torch's threads on a CPU."""

import ctypes

import torch

from refine_core.models.loading import device

_OMP_PAUSE_SOFT = 1


def release_thread_pool() -> None:
    """End this thread's OpenMP workers, before another thread computes. They return when needed.

    Each thread has a pool of its own. While all pools have more workers than there are cores,
    GNU OpenMP puts them to sleep after each operation, which makes small ones far slower.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)  # It came with OpenMP 5.
    if pause and device().type == "cpu" and torch.get_num_threads() > 1:
        pause(_OMP_PAUSE_SOFT)
