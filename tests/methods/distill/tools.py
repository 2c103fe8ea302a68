import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from refine_core.context import Context
from refine_core.methods.registry import stages_of
from refine_core.models import tiny
from refine_core.storage.workspace import Workspace
from tests.helpers import job_of
from tests.scripted_server import reply
from tests.training.tools import architecture

WITH_SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n" + tiny.CHATML
DATA = {"train": "builtin:arithmetic", "eval": "builtin:arithmetic", "max_train": 20, "max_eval": 4}


def model_of(kind="llama", **keys):
    """With the tiny models' tokens, and another shape."""
    own = {"vocab_size": 258, "eos_token_id": 257, "bos_token_id": None, "pad_token_id": None}
    return architecture(kind, **own | keys)


def saved(folder, template=WITH_SYSTEM, added=(), **keys):
    model_of(**keys).save_pretrained(folder)
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens([*added])
    tokenizer.save_pretrained(folder)
    return str(folder)


def job_for(teacher, job=None, **settings):
    own = {"batch_size": 4, "max_steps": 3, "max_completion_length": 6, "learning_rate": 3e-3}
    keys = {"data": DATA, "precision": "fp32", "checkpoint": {"every_steps": 2}}
    keys |= {"audit": {"max_tokens": 6, "baselines": ["base"], "max_calibration": 0}}
    teacher = {"model": teacher} if isinstance(teacher, str) else teacher
    return job_of("distill", teacher=teacher, distill=own | settings, **keys | (job or {}))


def run_stages(folder, job, *names):
    """In this process. Return the last one's summary."""
    stages, summary = stages_of(job), None
    for stage in (each for each in stages if each.name in names):
        (folder / stage.name).mkdir(parents=True, exist_ok=True)
        summary = stage.run(Context(job, Workspace.at(folder), stage.name, stages=stages))
    return summary


def as_vllm(folder):
    """A script of vLLM's routes, to inject faults into. tests/vllm has the real one."""
    model, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))

    def script(request):
        if "tokens" in request:
            return 200, {}, {"prompt": tokenizer.decode(request["tokens"])}
        if "add_generation_prompt" in request:
            opens = request["add_generation_prompt"]
            ids = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=opens)
            return 200, {}, {"tokens": ids["input_ids"], "max_model_len": 1024}
        if "prompt_logprobs" not in request:
            return reply("It is 1.")
        with torch.no_grad():
            logprobs = model(torch.tensor([ids := request["prompt"]])).logits[0].log_softmax(1)
        found = [{x: {"logprob": float(logprobs[i, x])}} for i, x in enumerate(ids[1:])]
        return 200, {}, {"choices": [{"prompt_logprobs": [None, *found]}]}

    return script
