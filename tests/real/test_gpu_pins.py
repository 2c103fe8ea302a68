"""The GPU images' pins."""

import re
import subprocess
import sys

import pytest

from tests.helpers import GPU_PINS, ROOT, pins

pytestmark = pytest.mark.real


def test_the_pins_resolve_and_are_complete():
    command = [sys.executable, "-m", "uv", "pip", "compile", "-q", "pyproject.toml", "-c", GPU_PINS]
    extras = re.findall(r"--extra (\w+)", (ROOT / "Makefile").read_text())  # Of `make gpu-pins`.
    command += [f"--extra={name}" for name in extras]
    command += ["--no-annotate", "--python-version=3.12", "--python-platform=x86_64-manylinux_2_39"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert pins(done.stdout) == pins(GPU_PINS.read_text())


def test_the_gpu_images_train_with_the_tested_libraries_on_torchs_own_cuda():
    gpu, tested = pins(GPU_PINS.read_text()), pins((ROOT / "constraints.txt").read_text())
    for name in ("transformers", "trl", "peft", "accelerate", "deepspeed", "math-verify"):
        assert gpu[name] == tested[name]
    base = re.search(r"nvidia/cuda:(\d+\.\d+\.)", (ROOT / "images/gpu.Dockerfile").read_text())
    assert gpu["cuda-toolkit"].startswith(base[1])
