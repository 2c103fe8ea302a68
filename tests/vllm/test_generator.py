"""The Generator of traces and audits, whose engine is a process of its own."""

import multiprocessing

import pytest

from refine_core.generation.connect import open_model
from refine_core.generation.generator import Sampling
from refine_core.models.loading import ModelSpec
from refine_core.storage.journal import UNKEPT, Journal
from refine_core.storage.store import FolderStore
from tests.helpers import problems

pytestmark = pytest.mark.vllm
PROMPTS = [problem.prompt for problem in problems(5)]
GREEDY = Sampling(8, temperature=0)


def opened(model, engine="vllm", journal=UNKEPT):
    return open_model(ModelSpec(model, precision="fp32", engine=engine), 2, journal)


def test_it_answers_as_the_model_does_and_runs_only_while_it_is_needed(model, tmp_path):
    journal = Journal(FolderStore(tmp_path), "kept")
    with opened(model, "transformers") as own, opened(model, journal=journal) as fast:
        first = fast.generate(PROMPTS, GREEDY)
        assert first == own.generate(PROMPTS, GREEDY)
        assert len(set(first)) == len(PROMPTS)
        assert fast._engine.model_config.max_model_len == 64

        copies = fast.generate(PROMPTS[:1] * 4, Sampling(100, temperature=1, min_tokens=99))
        assert len(set(copies)) == 4
        assert {copy.tokens for copy in copies} == {100}
        assert fast._engine.model_config.max_model_len == 256
        assert len(multiprocessing.active_children()) == 1

        assert fast.model.config.vocab_size == 258
        assert multiprocessing.active_children() == []
    with opened(model, journal=journal) as again:
        assert again.generate(PROMPTS, GREEDY) == first
        assert multiprocessing.active_children() == []
