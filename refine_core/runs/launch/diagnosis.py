"""What a rank's exception means: the advice to give, and whether running again can help."""

import re
import traceback

from refine_core.errors import RefineError, causes
from refine_core.models.gpu_faults import fault_in_code, hardware_fault
from refine_core.runs.launch.failures import Failure, Weight

_NO_MEMORY = re.compile("out of memory|allocate memory|bad_alloc")
_BROKEN_COLLECTIVE = re.compile(r"^Dist\w*Error|gloo|NCCL")


def explain(error: Exception, stage: str) -> Failure:
    # A GPU may fail within a load or a reward, whose error then wraps its own.
    history = "\n".join(f"{type(each).__name__}: {each}" for each in reversed(causes(error)))
    if hardware := hardware_fault(history):
        return Failure.of(hardware)
    if isinstance(error, RefineError):
        return Failure.of(error)
    cause = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, MemoryError) or _NO_MEMORY.search(cause):
        fix = "Lower its per_device_train_batch_size, its batch_size or its token limit"
        return Failure.of(
            RefineError(f"{stage} ran out of memory: {cause}. {fix}, then run again.")
        )
    if isinstance(error, OSError) or "No space left" in cause:
        fix = "Check the disk's space and permissions"
        return Failure.of(RefineError(f"{stage}: {cause}. {fix}, then run again."))
    if _BROKEN_COLLECTIVE.search(f"{type(error).__name__} {cause}") and not fault_in_code(history):
        fix = "Run again. If they never meet, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        return Failure(f"{stage} lost touch with a rank: {cause}\n{fix}", 175, Weight.ECHO)
    traceback.print_exception(error)
    return Failure(f"The stage {stage} crashed: {cause}", 1, Weight.CRASH)


def reconsider(failure: Failure, output: str, stage: str) -> Failure:
    """NCCL's watchdog and vLLM's engine tell of a GPU's error only in the rank's last output."""
    if failure.weight > Weight.CRASH:
        return failure
    errors = "\n".join(line for line in output.splitlines() if "Warning: " not in line)
    if hardware := hardware_fault(errors):
        return Failure.of(hardware)
    if cause := fault_in_code(errors):
        return Failure(f"The stage {stage} crashed: {cause}", 1, Weight.CRASH)
    return failure
