"""Finding where the host waits for the device. Without a GPU, it finds where it would."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__", "__array__"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__"}
# The size of what these return depends on the values.
_READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"}
_NOT_CALLERS = (str(Path(torch.__file__).parent), __file__)


@contextmanager
def recorded_waits() -> Iterator[list[str]]:
    """Yield a list that, after the block, has the file and line of each wait in it."""
    if not torch.cuda.is_available():
        with _AsOnGpu(waits := list[str]()):
            yield waits
        return
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield (waits := [])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = (each for each in said if "called a synchronizing CUDA operation" in str(each.message))
    waits += [f"{Path(each.filename).name}:{each.lineno}" for each in found]


class _AsOnGpu(TorchFunctionMode):
    """Treats the CPU as two places, and notes each call that would wait on CUDA.

    A tensor is on the host if it was made here without a `device` and from no tensor of the
    device's, or by `cpu()` or `to("cpu")`. All others are on the device.
    """

    def __init__(self, waits: list[str]) -> None:
        super().__init__()
        self._waits, self._on_host = waits, WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "backward":  # Else the code that it calls would run unseen.
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        given = [*_tensors([args, [*kwargs.values()]])]
        result = func(*args, **kwargs)
        if name in ("to", "cpu", "copy_"):
            source, is_on_host = self._copy(name, args, kwargs)
            is_moved = is_on_host != (source in self._on_host)
            waits = is_moved and not kwargs.get("non_blocking")
            result = result.view_as(result) if is_moved and result is source else result
        else:
            is_on_host = not kwargs.get("device") and all(x in self._on_host for x in given)
            waits = not is_on_host and self._would_wait(name, args, given)
        if waits:
            self._waits.append(_caller())
        if is_on_host:
            self._on_host.update(dict.fromkeys(_tensors(result)))
        return result

    def _copy(self, name: str, args: Any, kwargs: Any) -> tuple[Tensor, bool]:
        """What is copied, and whether the copy is on the host."""
        if name == "copy_":
            return args[1], args[0] in self._on_host
        for target in (*args[1:], kwargs.get("device")):
            if isinstance(target, Tensor):
                return args[0], target in self._on_host
            if isinstance(target, str | torch.device):
                return args[0], isinstance(target, str)
        return args[0], name == "cpu" or args[0] in self._on_host

    def _would_wait(self, name: str, args: Any, given: list[Tensor]) -> bool:
        """For a call that involves the device. CUDA refuses most that mix the two places."""
        if name in _READS or any(x.ndim and x in self._on_host for x in given):
            return True
        if name in ("tensor", "as_tensor", "new_tensor"):
            return not isinstance(args[name == "new_tensor"], Tensor)
        if name in ("__getitem__", "__setitem__"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            tensors = [*_tensors(index)]
            sets_number = name == "__setitem__" and not isinstance(args[2], Tensor)
            return any(isinstance(x, list | range | tuple) for x in index) or any(
                sets_number != (x.dtype == torch.bool) or not x.ndim for x in tensors
            )
        return (name, len(given)) == ("repeat_interleave", 2) or (name, len(args)) == ("where", 1)


def _tensors(nested: Any) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from _tensors(part)


def _caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "torch"
