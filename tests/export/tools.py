"""Runs that are made in this process, and their exports as plain transformers and PEFT see them."""

import json
import re
from pathlib import Path

import torch
import transformers
import yaml
from peft import LoraConfig, PeftModel, get_peft_model

from refine_core.config.ranks import Ranks
from refine_core.context import Context
from refine_core.methods.registry import stages_of
from refine_core.models import tiny
from refine_core.models.quantization import bitsandbytes
from refine_core.runs.jobs.loading import load_job
from refine_core.runs.record import RunRecord, StageRecord
from refine_core.storage.workspace import Workspace
from tests.helpers import call
from tests.training.tools import REWARDS

IDS = torch.tensor([[*range(40, 250, 9)]])
STEPS = {"learning_rate": 1e-2, "batch_size": 4, "max_steps": 2, "eval_size": 0}
SUMS = {"train": "builtin:arithmetic", "max_train": 8}
PAIRS = {"train": "builtin:pairs", "max_train": 8, "eval": "builtin:pairs", "max_eval": 4}
KINDS = {
    "sft": {"data": SUMS},
    "dpo": {"data": {"train": "builtin:pairs", "max_train": 8}},
    "reward_model": {"data": PAIRS},
    "grpo": {"data": SUMS, "rewards": f"{REWARDS}:mean_id", "max_completion_length": 4},
}
AUDIT = {"max_tokens": 4, "max_calibration": 0, "hacking": False}


def entry(name, kind="sft", lora=(), **keys):
    lora = None if lora is None else dict(lora)
    return {"name": name, "kind": kind, **KINDS[kind], **STEPS, "lora": lora} | keys


def pipeline(*stages, model="tiny:causal", **keys):
    job = {"name": "t", "model": str(model), "precision": "fp32", "stages": [*stages]}
    return job | {"data": {"eval": "builtin:arithmetic", "max_eval": 4}, "audit": AUDIT} | keys


def alone(method="sft", model="tiny:causal", lora=(), **keys):
    section = entry("", method, lora)
    data = {"eval": "builtin:arithmetic", "max_eval": 4} | section.pop("data")
    del section["name"], section["kind"]
    job = {"name": "t", "method": method, "model": str(model), "precision": "fp32", "data": data}
    return job | {method: section} | keys


def job_file(folder, values):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "job.yaml").write_text(yaml.safe_dump(values))
    return path


def trained(folder, values, audits=False):
    """A run in `folder`. Without `audits` it has stopped before them."""
    job, workspace = load_job(job_file(folder.parent, values)), Workspace.at(folder)
    stages, states = stages_of(job), {}
    for stage in stages:
        states[stage.name] = StageRecord()
        if audits or not stage.name.endswith("audit"):
            (folder / stage.name).mkdir(parents=True)
            summary = stage.run(Context(job, workspace, stage.name, Ranks(), stages))
            states[stage.name] = StageRecord(state="done", summary=summary)
    RunRecord.new(job, {}, states).write(workspace)
    return folder


def export(run, output, *options, code=0):
    return call("export", run, "--output", output, *options, code=code).stderr


def load(folder, **how):
    config = json.loads(Path(folder, "config.json").read_text())
    kind = getattr(transformers, config["architectures"][0])
    return kind.from_pretrained(folder, **{"dtype": torch.float32} | how).eval()


def on_its_base(adapter):
    config = adapter_config(adapter)
    base = Path(adapter, config["base_model_name_or_path"])
    if config["task_type"] == "SEQ_CLS":
        pad = transformers.AutoTokenizer.from_pretrained(adapter).pad_token_id
        how = {"num_labels": 1, "pad_token_id": pad, "dtype": torch.float32}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **how)
    else:
        model = load(base)
    return PeftModel.from_pretrained(model, adapter, strict_adapter_check="error").eval()


def adapter_config(adapter):
    return json.loads(Path(adapter, "adapter_config.json").read_text())


@torch.no_grad()
def logits(model):
    return model(
        IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    ).logits


def gap(first, second):
    return (logits(first) - logits(second)).abs().max().item()


def stored_adapter(folder, base, model=None, **config):
    """As PEFT alone would make it. Return the model with it."""
    bitsandbytes()
    torch.manual_seed(1)
    own = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "down_proj"]} | config
    model = get_peft_model(model or load(base), LoraConfig(**{"task_type": "CAUSAL_LM"} | own))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def base_in_bf16(folder):
    tiny.causal().bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def card_of(folder):
    """Its front matter, and the rest."""
    _, front, body = Path(folder, "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front), body


def snippet(folder, base=""):
    code = re.search(r"```python\n(.*)```", card_of(folder)[1], re.DOTALL)[1]
    return code.replace("PATH/TO/THIS/FOLDER", str(folder)).replace("PATH/TO/THE/BASE", str(base))
