"""Running the parts, and what they end in: a table and a JSON file."""

import platform
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import torch

from eval.gpu_check.harness import Check, CheckFailedError, Figures, Harness
from eval.gpu_check.models import Size
from eval.gpu_check.packages import unsupported_packages
from refine_core.cli.rows import print_rows
from refine_core.errors import excerpt
from refine_core.storage.files import write_json
from refine_core.telemetry.messages import LOGGER

_PACKAGES = ("torch", "transformers", "trl", "peft", "accelerate", "deepspeed", "vllm")
NO_GPU = (
    "There is no GPU, so this ran on the CPU, where vLLM ignores sleep. "
    "It shows that the check works, and nothing about a GPU."
)


@dataclass(frozen=True)
class Result:
    part: str
    check: str
    outcome: Literal["passed", "failed", "skipped"]
    seconds: float = 0
    figures: Figures = field(default_factory=dict)
    reason: str | None = None


def run_parts(
    parts: Mapping[str, Sequence[Check]], size: Size, seconds: float, file: Path
) -> list[Result]:
    """The file is written after each check, so that one that is cut short keeps what it had."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    header = {"gpu": gpu, "size": size.name, "models": [size.causal.name, size.seq2seq.name]}
    versions = {name: version(name) for name in _PACKAGES if find_spec(name)}
    unsupported = unsupported_packages()
    versions |= {"python": platform.python_version(), "cuda": torch.version.cuda or "none"}
    title = f"{gpu or 'No GPU'}, with random weights: {size.causal.name} and {size.seq2seq.name}"
    LOGGER.info(title)
    file.parent.mkdir(parents=True, exist_ok=True)
    results, count = list[Result](), sum(map(len, parts.values()))
    for result in _results(parts, size, bool(gpu), seconds, file.parent):
        LOGGER.info(f"{result.part}: {result.check}: {result.outcome}")
        results.append(result)
        found = {"finished": len(results) == count, "checks": [*map(asdict, results)]}
        found |= {"versions": versions, "unsupported": unsupported}
        write_json(file, header | {"note": None if gpu else NO_GPU} | found)
    print(title)
    print_rows([["part", "check", "outcome", "seconds", ""], *map(_cells, results)])
    tally = ", ".join(
        f"{n} {outcome}" for outcome, n in Counter(r.outcome for r in results).items()
    )
    print(f"{tally}. The figures are in {file}, and each part's log is beside it.")
    if unsupported:
        print(f"Refine does not support these versions: {'; '.join(unsupported)}.")
    if not gpu:
        print(NO_GPU)
    return results


def _results(
    parts: Mapping[str, Sequence[Check]], size: Size, has_gpu: bool, seconds: float, logs: Path
) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as shared:
        for part, checks in parts.items():
            log, deadline = logs / f"{part}.log", time.monotonic() + seconds
            log.write_bytes(b"")
            for check in checks:
                with tempfile.TemporaryDirectory() as own:
                    harness = Harness(size, has_gpu, Path(shared), Path(own), log, deadline)
                    yield _result(part, check, harness)


def _result(part: str, check: Check, harness: Harness) -> Result:
    if missing := [name for name in check.needs if find_spec(name) is None]:
        return Result(part, check.name, "skipped", reason=f"not installed: {', '.join(missing)}")
    started, figures, reason = time.monotonic(), Figures(), None
    try:
        figures = check.run(harness)
    except CheckFailedError as error:
        reason = str(error)
    except Exception as error:  # Whatever broke, the other checks are still worth the machine.
        reason = f"{type(error).__name__}: {excerpt(str(error), 200)}"
        with harness.log.open("a") as log:
            traceback.print_exception(error, file=log)
    took = round(time.monotonic() - started, 1)
    return Result(part, check.name, "failed" if reason else "passed", took, figures, reason)


def _cells(result: Result) -> list[str]:
    figures = "; ".join(f"{name} {value:.3g}" for name, value in result.figures.items())
    return [
        result.part,
        result.check,
        result.outcome,
        f"{result.seconds:.0f}",
        result.reason or figures,
    ]
