import pytest
import torch

from tests.helpers import lines
from tests.training.tools import grpo, sft

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_both_trainers_learn_on_cuda_in_its_own_precision(tmp_path, lora):
    same = {"job": {"precision": "auto"}, "lora": lora, "learning_rate": 5e-3, "max_steps": 40}
    sft(tmp_path, **same)
    grpo(tmp_path, batch_size=32, num_generations=8, **same)
    losses = [line["loss"] for line in lines(tmp_path / "sft/metrics.jsonl")]
    rewards = [line["reward"] for line in lines(tmp_path / "grpo/metrics.jsonl")]
    assert losses[-1] < 0.8 * losses[0]
    assert sum(rewards[-10:]) > sum(rewards[:10])
    assert torch.cuda.max_memory_allocated() > 0
