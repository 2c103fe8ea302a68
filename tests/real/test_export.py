"""Exports as their users get them: in a process without Refine, and by way of S3."""

import json
import os
import subprocess
import sys

import pytest
import torch

from refine_core.storage.mirror import local_path
from refine_core.storage.s3 import S3Store
from refine_core.storage.transfer import push
from tests.export.test_command import hashes
from tests.export.tools import (
    IDS,
    adapter_config,
    alone,
    base_in_bf16,
    card_of,
    entry,
    export,
    gap,
    job_file,
    load,
    logits,
    pipeline,
    snippet,
    trained,
)
from tests.helpers import refine
from tests.training.test_adapters import loaded
from tests.vllm.tools import SMOLLM

pytestmark = pytest.mark.real
FORMS = {"fp32": [], "bf16": ["--dtype=bf16"], "adapter": ["--adapter"]}
PLAIN = """
import json, sys
sys.modules["refine_core"] = None
import torch
from peft import AutoPeftModelForCausalLM

cards, ids = json.load(sys.stdin)
models = {}
for form, code in cards.items():
    exec(code, names := {})
    models[form] = names["model"]
models["by its config"] = AutoPeftModelForCausalLM.from_pretrained("adapter", dtype="float32")
torch.save({k: x(torch.tensor(ids)).logits.detach() for k, x in models.items()}, "logits.pt")
"""


def two_stages(folder, base, **keys):
    """SFT and then GRPO with LoRA, and the last one's export in each form."""
    stages = entry("warm", lora={"r": 8}, **keys), entry("rl", "grpo", {"r": 8}, **keys)
    run = trained(folder / "run", pipeline(*stages, model=base, precision="bf16"))
    for form, options in FORMS.items():
        export(run, folder / form, *options)
    return run / "rl/model"


@pytest.mark.parametrize("base", [None, pytest.param(SMOLLM, marks=pytest.mark.exhaustive)])
def test_each_form_loads_by_its_card_in_plain_transformers_and_peft(tmp_path, base):
    keys = {"learning_rate": 3e-4} if base else {}
    merged = two_stages(tmp_path, base or base_in_bf16(tmp_path / "base"), **keys)
    cards = {form: snippet(tmp_path / form, tmp_path / "base") for form in FORMS}
    how = {"cwd": tmp_path, "env": os.environ | {"HF_HUB_OFFLINE": "1"}, "text": True}
    given = json.dumps([cards, IDS.tolist()])
    subprocess.run([sys.executable, "-c", PLAIN], input=given, check=True, **how)
    found, expected = torch.load(tmp_path / "logits.pt"), logits(load(merged))
    found["base"] = logits(load(tmp_path / "base")) if not base else logits(loaded(base))
    gaps = {form: (own - expected).abs().max().item() for form, own in found.items()}
    sizes = {form: sum(x.stat().st_size for x in (tmp_path / form).iterdir()) for form in FORMS}
    print(f"The largest logit is {expected.abs().max():.1f}. Gaps: {gaps}. Bytes: {sizes}.")
    assert max(gaps["fp32"], gaps["adapter"], gaps["by its config"]) < 1e-4
    assert gaps["base"] > 0.1
    rounded = logits(load(merged, dtype=torch.bfloat16))
    torch.testing.assert_close(found["bf16"], rounded, rtol=0, atol=0)
    assert card_of(tmp_path / "adapter")[0].get("base_model") == base


def test_a_run_on_s3_exports_to_s3_and_to_a_folder(bucket, tmp_path):
    run = trained(tmp_path / "run", pipeline(entry("warm"), entry("last")))
    push(str(run), there := bucket.uri("run"), False)
    stored = S3Store(there).list("")
    export(there, tmp_path / "here")
    export(run, bucket.uri("out"))
    assert hashes(local_path(bucket.uri("out"))) == hashes(tmp_path / "here")
    assert "already holds files" in export(run, bucket.uri("out"), "--dtype=bf16", code=2)
    assert "within a run" in export(there, f"{there}/out", code=2)
    export(there, adapter := bucket.uri("adapter"), "--adapter")
    assert adapter_config(local_path(adapter))["base_model_name_or_path"] == "base"
    assert gap(loaded(adapter), load(run / "last/model")) < 1e-4
    assert S3Store(there).list("") == stored


@pytest.mark.exhaustive
def test_a_job_on_s3_goes_on_from_another_s_adapter(bucket, tmp_path):
    first, second = bucket.uri("first"), bucket.uri("second")
    refine("run", job_file(tmp_path, alone()), "--output", first, "--stage=sft")
    stages = entry("on", lora={"adapter": f"{first}/sft/adapter"}), entry("last")
    refine("run", job_file(tmp_path, pipeline(*stages)), "--output", second)
    export(second, tmp_path / "out", "--adapter")
    assert adapter_config(tmp_path / "out")["r"] == 32
    assert bucket.bucket not in card_of(tmp_path / "out")[1]
    merged = load(local_path(f"{second}/last/model"))
    assert gap(loaded(tmp_path / "out"), merged) < 1e-4
    assert gap(loaded(f"{second}/last/adapter"), merged) < 1e-4
