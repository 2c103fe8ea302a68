"""Telling a fault of a GPU or its driver, which another start may not have, from one in code."""

import os
import re
import socket
from functools import cache

from refine_core.config.environment import whole_number
from refine_core.errors import TransientError

GPUS = "REFINE_GPUS"
"""How many GPUs the cluster has given this container."""
NODE = "REFINE_NODE_NAME"

# As the CUDA runtime and torch word them. "unspecified launch failure" may as well be a bug.
_HARDWARE = re.compile(
    r"(?:CUDA|Cuda|cuda)[^\n]{0,200}?(?:"
    r"uncorrectable ECC error encountered"
    r"|uncorrectable NVLink error detected"
    r"|Invalid access of peer GPU memory over nvlink or a hardware error"
    r"|(?:is/are|devices are) busy or unavailable"
    r"|system not yet initialized"  # NVSwitch's fabric manager is not up.
    r"|driver initialization failed"
    r"|unknown error"  # A GPU that has fallen off the bus.
    r")|NVMLError_GpuIsLost|GPU is lost"
)
_IN_CODE = re.compile(
    r"(?:CUDA|Cuda|cuda)[^\n]{0,200}?(?:device-side assert triggered|an illegal memory access)"
)


def hardware_fault(text: str) -> TransientError | None:
    """From an error's message, or a process's last output. After a bug, any error may follow."""
    found = _HARDWARE.search(text)
    return gpu_failure(found[0]) if found and not fault_in_code(text[: found.start()]) else None


def fault_in_code(text: str) -> str | None:
    return found[0] if (found := _IN_CODE.search(text)) else None


def gpu_failure(cause: str) -> TransientError:
    node = os.environ.get(NODE) or socket.gethostname()
    return TransientError(
        f"A GPU of the node {node} has failed: {cause}\nRun again to resume. If it fails there "
        "again, keep the job off that node, and have its GPUs checked with `nvidia-smi -q`."
    )


@cache
def require_given_gpus() -> None:
    """torch takes a driver that does not start for a machine without GPUs, and uses the CPU."""
    import torch

    given = whole_number(GPUS, 0, 2**10, default=0)
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not (given and torch.backends.cuda.is_built()) or chosen == "":
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise gpu_failure(str(error).strip().partition("\n")[0]) from None
    if (count := torch.cuda.device_count()) < given and chosen is None:
        raise gpu_failure(f"the driver sees {count} of the {given} that this pod was given")
