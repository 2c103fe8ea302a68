"""Exports in vLLM's own API, and training on vLLM from an adapter and in 4 bits."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.export.tools import load, stored_adapter
from tests.real.test_export import two_stages
from tests.vllm.tools import LARGEST_GAP, SMOLLM, engines, gaps, train

pytestmark = pytest.mark.vllm
ASKED = [[{"role": "user", "content": text}] for text in ("What is 17 + 25?", "Name a colour.")]


def answers(engine, tokenizer, **more):
    """Each greedy answer's prompt, tokens and log-probabilities."""
    from vllm import SamplingParams

    how = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
    for output in engine.chat(
        ASKED, how, use_tqdm=False, chat_template=tokenizer.chat_template, **more
    ):
        [own] = output.outputs
        drawn = zip(own.token_ids, own.logprobs, strict=True)
        yield output.prompt_token_ids, own.token_ids, [of[token].logprob for token, of in drawn]


@torch.no_grad()
def apart(model, found):
    """The mean gap to the log-probabilities of a model in transformers."""
    parts = []
    for prompt, tokens, logprobs in found:
        every = model(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
        own = every.log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])[:, 0]
        parts.append((own - torch.tensor(logprobs)).abs())
    return torch.cat(parts).mean().item()


@pytest.mark.parametrize("name", [None, pytest.param(SMOLLM, marks=pytest.mark.exhaustive)])
def test_the_bf16_model_and_the_adapter_on_its_base_answer_as_the_run_s_model(
    model, tmp_path, name
):
    import vllm
    from vllm.lora.request import LoRARequest

    base = name or model
    merged = load(two_stages(tmp_path, base, learning_rate=3e-3 if name else 1e-2))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    small = {"max_model_len": 128, "gpu_memory_utilization": 0.2, "enforce_eager": True}
    with engines():
        found = {"bf16": [*answers(vllm.LLM(model=str(tmp_path / "bf16"), **small), tokenizer)]}
    with engines():
        engine = vllm.LLM(model=base, enable_lora=True, **small)
        request = LoRARequest("mine", 1, str(tmp_path / "adapter"))
        found["adapter"] = [*answers(engine, tokenizer, lora_request=request)]
        found["base"] = [*answers(engine, tokenizer)]
    figures = {form: apart(merged, own) for form, own in found.items()}
    print(f"The mean gaps to the merged model's log-probabilities are {figures}.")
    assert max(figures["bf16"], figures["adapter"]) < min(0.1, figures["base"] / 5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", ["model", "adapter", "4 bits"])
def test_vllm_samples_the_policy_that_is_trained(model, tmp_path, start):
    stored_adapter(first := tmp_path / "first", model)
    if start == "4 bits":
        pytest.importorskip("bitsandbytes")
    lora = {"model": {}, "adapter": {"adapter": str(first)}, "4 bits": {"load_in_4bit": True}}
    name = str(first) if start == "model" else model
    logged = train("grpo", tmp_path, name, lora=lora[start], beta=0.01)
    assert max(gaps(logged)) < LARGEST_GAP
    assert logged[0]["kl"] < 1e-6 < logged[-1]["kl"]
