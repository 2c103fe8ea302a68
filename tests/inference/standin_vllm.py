"""vLLM needs a GPU, so this scripts its replies, with transformers, behind the same calls.

It shows that our side does the right thing with them. tests/real/test_vllm_source.py checks
that the real one takes these calls, and the `gpu` tests run it.
"""

import random
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from types import SimpleNamespace as Bag

import torch

from refine_core.inference.decoding import Decoding, decode
from refine_core.inference.models import ModelSpec, load_chat, load_model


class Llm:
    """Both `LLM` and its `llm_engine`."""

    gap = 0.0
    """How far its log-probabilities lie above the true ones."""

    def __init__(self, model, **options):
        self.model = load_model(spec := ModelSpec(model), load_chat(spec), torch.float32)
        self.options, self.loads, self.is_up = options, 0, True
        self._waiting, self._rng = [], random.Random(0)
        self.llm_engine = self.engine_core = self
        self.model_executor = Bag(driver_worker=Bag(model_runner=Bag(model=self)))

    def load_weights(self, weights):
        for name, weight in weights:
            self.model.get_parameter(name).data.copy_(weight)

    def reset_prefix_cache(self):
        self.loads += 1

    def shutdown(self):
        self.is_up = False

    def add_request(self, request_id, prompt, params):
        self._waiting.append((request_id, prompt, params))

    def has_unfinished_requests(self):
        return bool(self._waiting)

    def step(self):
        return [self._answer(*self._waiting.pop())]  # The last one ends first.

    def generate(self, prompts, sampling_params, use_tqdm):
        return [self._answer("", prompt, sampling_params) for prompt in prompts]

    def _answer(self, request_id, prompt, params):
        ids = prompt["prompt_token_ids"]
        assert self.is_up
        assert len(ids) + params.max_tokens <= self.options["max_model_len"]
        self.model.generation_config.eos_token_id = params.stop_token_ids
        least = getattr(params, "min_tokens", 0)
        how = Decoding(params.max_tokens, params.temperature, params.top_p, params.top_k, least)
        rng = random.Random(params.seed) if hasattr(params, "seed") else self._rng
        [done] = decode(self.model, [ids], how, [rng])
        tops = [
            {t: Bag(rank=1, logprob=p + self.gap)}
            for t, p in zip(done.ids, done.logprobs, strict=True)
        ]
        output = Bag(token_ids=done.ids, logprobs=tops)
        return Bag(request_id=request_id, finished=True, prompt_token_ids=ids, outputs=[output])


def install(monkeypatch):
    """Return the list of engines that get started."""
    from trl.generation import vllm_generation

    engines = []

    def start(**options):
        engines.append(Llm(**options))
        return engines[-1]

    names = {"LLM": start, "SamplingParams": Bag, "RequestOutputKind": Bag(FINAL_ONLY=2)}
    for name in ("vllm", "vllm.sampling_params"):
        vars(module := ModuleType(name)).update(names, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    for name, value in (names | {"is_vllm_available": lambda min_version=None: True}).items():
        monkeypatch.setattr(vllm_generation, name, value, raising=False)
    return engines
