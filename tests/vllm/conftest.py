import os
from dataclasses import replace
from unittest import mock

import pytest

from eval.gpu_check.models import TINY
from refine_core.models.names import has_vllm


@pytest.fixture(scope="session", autouse=True)
def vllm():
    if not has_vllm():
        pytest.skip("vLLM is not installed")


@pytest.fixture(autouse=True)
def own_environment():
    """The Generators set variables for vLLM."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """With weights so large that the greedy answer depends on the question."""
    shape = replace(TINY.causal, sizes=TINY.causal.sizes | {"initializer_range": 0.3})
    return str(shape.save(tmp_path_factory.mktemp("model")))
