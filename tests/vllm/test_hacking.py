"""The audit of reward hacking samples and cuts on vLLM as it does on transformers."""

import shutil

import pytest

from refine_core.context import Context
from refine_core.methods.registry import stages_of
from refine_core.storage.workspace import Workspace
from tests.helpers import exchange, job_of, lines, report
from tests.training.tools import sft

pytestmark = [pytest.mark.vllm, pytest.mark.exhaustive]


def test_both_engines_find_the_same(model, tmp_path):
    data = {"train": "builtin:arithmetic", "eval": "builtin:arithmetic", "max_train": 8}
    keys = {"model": model, "precision": "fp32", "data": data | {"max_eval": 4}}
    keys |= {"audit": {"max_tokens": 48, "temperature": 0, "max_calibration": 0}}
    worked = "Add.\nAdd.\nThe answer is \\boxed{7}."
    [stage, _] = stages_of(job_of("grpo", **keys))
    rows = [exchange(p.question, worked, p.id) for p in stage.inputs().graded["data.train"]]
    sft(tmp_path, rows, {"model": model}, max_steps=100, batch_size=4, learning_rate=1e-2)
    found = {}
    for engine in ("vllm", "transformers"):
        job, folder = job_of("grpo", **keys, engine=engine), tmp_path / engine
        shutil.copytree(tmp_path / "sft/model", folder / "grpo/model")
        (folder / "audit").mkdir()
        stages = stages_of(job)
        stages[-1].run(Context(job, Workspace.at(folder), "audit", stages=stages))
        found[engine] = report(folder / "audit")["hacking"], lines(folder / "audit/evidence.jsonl")
    assert found["vllm"] == found["transformers"]
    assert found["vllm"][0][0]["figures"]["reward_area"]["end"]["n"] > 0
