"""A teacher on vLLM's server, and a student that vLLM samples."""

import pytest
import torch

from refine_core.config.job import Endpoint
from refine_core.config.ranks import reserve_port
from refine_core.generation.chat import Chat
from refine_core.models import tiny
from refine_core.models.loading import ModelSpec
from refine_core.models.logprobs import label_logprobs
from refine_core.rollouts.teacher import Completed, LocalTeacher, ServedTeacher, UnfitTeacherError
from tests.helpers import report
from tests.methods.distill.tools import job_for, run_stages, saved
from tests.vllm.tools import LARGEST_GAP, engines, gaps, history, serving

pytestmark = pytest.mark.vllm


def test_a_served_teacher_scores_as_a_local_one_and_teaches(model, tmp_path):
    folder = saved(tmp_path / "teacher", vocab_size=320, head_dim=32, hidden_size=64)
    chat, asked = Chat(tiny.tokenizer()), [{"role": "user", "content": "Hi"}]
    rows = [Completed(asked, [1, 2], ids) for ids in ([5, 200, 130, 257], [5, 200, 7], [9] * 2000)]
    local = LocalTeacher(chat, ModelSpec(folder, precision="fp32"))
    with serving(folder, reserve_port(), tmp_path / "log") as root:
        endpoint = {"model": "mine", "url": f"{root}/v1"}
        served = ServedTeacher(chat, Endpoint(**endpoint)).pair(rows)
        assert [x.teacher for x in served[:2]] == [x.teacher for x in local.pair(rows[:2])]
        assert (len(served[2].teacher[0]), served[2].is_cut) == (1023, True)
        expected = label_logprobs(local.load(), [x.teacher for x in served])
        torch.testing.assert_close([x.logprobs for x in served], expected, rtol=0, atol=1e-3)
        other = tiny.tokenizer()
        other.add_tokens(["<new>"])
        with pytest.raises(UnfitTeacherError, match="another vocabulary"):
            ServedTeacher(Chat(other), Endpoint(**endpoint))
        job = job_for(endpoint, {"model": model, "engine": "vllm"}, max_steps=20, batch_size=16)
        with engines():
            run_stages(tmp_path, job, "distill")
        run_stages(tmp_path, job.model_copy(update={"engine": "transformers"}), "audit")
    logged = history(tmp_path / "distill")
    assert max(gaps(logged)) < LARGEST_GAP
    first, last = (sum(x["teacher_kl"] for x in part) for part in (logged[:4], logged[-4:]))
    print(f"teacher_kl: {first / 4:.3f}, then {last / 4:.3f}")
    assert last < 0.95 * first
    assert report(tmp_path / "audit")["metrics"]["teacher_kl"]["n"] == 4
