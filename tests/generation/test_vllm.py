"""What needs no engine. tests/vllm has the rest."""

import signal
import subprocess
from types import SimpleNamespace

import pytest

from refine_core.config.ranks import Ranks
from refine_core.errors import InputError
from refine_core.generation.vllm import VllmGenerator, end_with_us
from refine_core.models.loading import ModelSpec
from refine_core.runs.checks.preflight import check_inputs
from refine_core.storage.journal import Journal
from tests.helpers import job_of
from tests.training.tools import ending_often


@pytest.fixture
def model(tmp_path):
    return ending_often(tmp_path)


@pytest.mark.parametrize(("last_words", "ending"), [(b"", signal.SIGKILL), (b"\n", signal.SIGTERM)])
def test_an_engine_is_killed_only_if_its_owner_goes_without_a_word(last_words, ending):
    with subprocess.Popen(["sleep", "600"]) as engine:
        end_with_us([SimpleNamespace(pid=engine.pid)]).communicate(last_words)
        engine.terminate()
    assert engine.returncode == -ending


@pytest.mark.parametrize(("rows", "ranks", "size"), [(300, 8, 38), (5000, 2, 834), (0, 1, 1)])
def test_every_rank_gets_its_share(model, rows, ranks, size):
    generator = VllmGenerator(ModelSpec(model), Journal(ranks=Ranks(0, ranks, ranks)))
    assert generator._batch_size(rows) == size


def test_asking_for_vllm_without_it_gives_the_command(model, monkeypatch):
    monkeypatch.setattr("refine_core.models.names.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"refine-core\[vllm\]"):
        check_inputs(job_of("sft", model=model, engine="vllm"))
    with pytest.raises(InputError, match="cannot load tiny:causal"):
        check_inputs(job_of("sft", engine="vllm"))
