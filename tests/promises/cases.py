"""The jobs that `release.py` stops. As a script, under the release's code, it writes their files.

Between them they cover what a checkpoint can hold. All are in fp32 and without dropout, and their
learning rates are so high that any state that a resume loses shows in the next steps.

Another CPU rounds in another way, and one other token would change all steps after it. So the
completions are few and short, and each seed is one at which no draw comes within 2e-5 of the border
between two tokens.
"""

import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

_TRAINED = {"refine": ("warmup", "sft", "grpo"), "refiner": ("warmup", "critic", "loop")}
_TRAINED |= {"crystal": ("imitation", "ppo")}
_STEPS = "learning_rate: 0.01, batch_size: 4, max_steps: 10, eval_steps: 3, eval_samples: 0"
_FIRST = "learning_rate: 0.01, batch_size: 4, max_steps: 3, eval_samples: 0"
_ONLINE = f"{_STEPS}, batch_size: 8, max_completion_length: 4, eval_size: 2"
_REWARDS = "rewards: [rewards.py:low_ids, {function: rewards.py:first_id, weight: 0.5}]"
_JOBS = {
    "sft": f"sft: {{{_STEPS}}}",
    "grpo": f"grpo: {{{_ONLINE}, {_REWARDS}}}",
    "ppo": f"ppo: {{{_ONLINE}, {_REWARDS}, batch_size: 4, num_ppo_epochs: 2}}",
    "refine": f"""
        warmup: {{{_FIRST}}}
        traces: {{label: probability, max_tokens: 4}}
        sft: {{{_FIRST}}}
        grpo: {{{_ONLINE}, problems: 10, temperature: 1.5, rules: upstream}}""",
    "refiner": f"""
        warmup: {{{_FIRST}, share: 1, dropout: false}}
        critic_data: {{perturbed: 1, tries: 0}}
        critic: {{{_FIRST}, dropout: false}}
        loop: {{{_STEPS}, max_completion_length: 3, turns: 2, dropout: false}}""",
    "crystal": f"""
        max_knowledge_tokens: 48
        imitation: {{{_FIRST}, introspection_steps: 2, reasoning_steps: 1}}
        ppo: {{{_ONLINE}, batch_size: 4, num_ppo_epochs: 2, ppo_steps: 3, reasoning_steps: 2,
          normalization_samples: 8}}""",
    "hindsight": f"hindsight: {{{_STEPS}, max_masking: 0.3}}",
}
_REWARD_FILE = """def low_ids(completion_ids, **kwargs):
    return [sum(token < 48 for token in ids) / max(1, len(ids)) for ids in completion_ids]


def first_id(completion_ids, **kwargs):
    return [sum(ids[:1]) % 8 / 8 for ids in completion_ids]


def watching(completion_ids, trainer_state, log_metric, log_extra, question, **kwargs):
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("question", question)
    return [(sum(ids[:1]) + trainer_state.global_step) % 3 or None for ids in completion_ids]
"""
_AUTO = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
_RISE = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
_OWN_DEEPSPEED = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": _AUTO | {"torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": _RISE | {"total_num_steps": "auto"}},
    **dict.fromkeys(("train_batch_size", "gradient_clipping"), "auto"),
}


@dataclass(frozen=True)
class Case:
    method: str
    ranks: int = 1
    deepspeed: str | None = None
    keys: str = ""
    """Further settings of the stage that is stopped."""
    model: str = "causal"
    stopped: str | None = None
    """By default the last stage that trains."""
    lines: int = 4
    """Of that stage's metrics, when it is stopped; at 0 it is not."""

    @property
    def trained(self):
        return _TRAINED.get(self.method, (self.method,))

    @property
    def stage(self):
        return self.stopped or self.trained[-1]

    def job(self, seed):
        job = {"name": "stored", "method": self.method, "model": "base", "output": "run"}
        job |= {"seed": seed, "precision": "fp32", "deepspeed": self.deepspeed}
        job |= {"data": {"train": "rows.jsonl"}, "checkpoint": {"every_steps": 2, "keep": 1}}
        job |= yaml.safe_load(_JOBS[self.method]) | {"audit": {"max_tokens": 4}}
        job[self.stage] |= yaml.safe_load(f"{{{self.keys}}}")
        return job


_LORA, _DECAY = "lora: {r: 2, lora_alpha: 4}", "weight_decay: 0.5"
_COSINE = "lr_scheduler_type: cosine, warmup_steps: 2"
_MICRO = "per_device_train_batch_size: 1"
_UPDATES = "batch_size: 8, num_mini_batches: 2, warmup_steps: 6, normalization_samples: 8"
_TWICE = "beta: 0.1, num_iterations: 2"
STOPPED = {
    "sft-lora": Case("sft", keys=f"{_LORA}, {_COSINE}"),
    "ppo-lora": Case("ppo", keys=f"{_LORA}, {_UPDATES}, {_DECAY}"),
    "sft-zero3-two": Case("sft", 2, "zero3", f"{_DECAY}, {_COSINE}"),
    "sft-zero2-two": Case("sft", 2, "zero2", f"{_DECAY}, {_MICRO}", "tied"),
    "ppo-zero3-two": Case("ppo", 2, "zero3", f"{_UPDATES}, {_DECAY}"),
    "grpo-lora-zero3-two": Case("grpo", 2, "zero3", f"{_LORA}, beta: 0.1"),
    "sft-zero1": Case("sft", 1, "zero1", f"{_DECAY}, logging_steps: 2, eval_steps: 5", lines=3),
    "grpo": Case("grpo", keys=f"{_TWICE}, {_DECAY}, {_COSINE}", model="tied"),
    "grpo-lora-two": Case("grpo", 2, keys=f"{_LORA}, {_TWICE}, {_MICRO}"),
    "ppo-two": Case("ppo", 2, keys=f"{_UPDATES}, {_DECAY}, whiten_rewards: true"),
    "refine": Case("refine"),
    "refine-two": Case("refine", 2, keys=f"max_steps: 10, {_DECAY}", stopped="sft"),
    "refiner": Case("refiner", keys=f"{_DECAY}, batch_size: 8", model="seq2seq"),
    "refiner-zero3-two": Case("refiner", 2, "zero3", f"{_DECAY}, batch_size: 8", "seq2seq"),
    "crystal": Case("crystal", keys=_DECAY, model="seq2seq"),
    "crystal-two": Case("crystal", 2, model="seq2seq", lines=6),
    "hindsight": Case("hindsight", keys=_DECAY),
    "hindsight-zero1-two": Case("hindsight", 2, "zero1_offload", _COSINE),
    "sft-own-deepspeed": Case("sft", 1, "deepspeed.json", f"{_DECAY}, warmup_steps: 3"),
}
_TEXT = "general_text: {data: {path: rows.jsonl, columns: {text: question}}, max_length: 32}"
_SETTINGS = {
    "sft-cut": Case("sft", keys="max_length: 160, max_grad_norm: 0, gradient_checkpointing: true"),
    "sft-epochs": Case("sft", keys="max_steps: null, num_train_epochs: 1.5, warmup_steps: 0.25"),
    "sft-experts": Case("sft", model="experts"),
    "sft-seq2seq": Case("sft", keys="lora: {r: 2, target_modules: [q, v]}", model="seq2seq"),
    "grpo-experts": Case("grpo", model="experts"),
    "grpo-gspo": Case(
        "grpo", keys=f"{_TWICE}, loss_type: grpo, importance_sampling_level: sequence"
    ),
    "grpo-dr": Case("grpo", keys="loss_type: dr_grpo, scale_rewards: none, temperature: 0.7"),
    "grpo-dapo": Case(
        "grpo",
        keys="num_iterations: 3, epsilon: 0.02, epsilon_high: 0.05, scale_rewards: batch,"
        " mask_truncated_completions: true",
    ),
    "grpo-watching": Case("grpo", keys="rewards: [rewards.py:watching]"),
    "ppo-watching": Case("ppo", keys="rewards: [rewards.py:watching], kl_coef: 0"),
    "ppo-clipped": Case(
        "ppo",
        keys="cliprange: 0.02, cliprange_value: 0.02, vf_coef: 0.5, gamma: 0.9, lam: 0.7,"
        " min_completion_length: 2, temperature: 0.7",
    ),
    "ppo-seq2seq": Case("ppo", keys=_LORA, model="seq2seq"),
    "refiner-noise": Case("refiner", keys="turns: 3, noise: 0.5", model="seq2seq"),
    "crystal-joint": Case(
        "crystal", keys="schedule: joint, no_knowledge_weight: 0.5", model="seq2seq"
    ),
    "crystal-frozen": Case(
        "crystal",
        keys="schedule: ppo_only, frozen_reward: true, reward_shape: probability_gain",
        model="seq2seq",
    ),
    "hindsight-text": Case("hindsight", keys=f"{_TEXT}, loss_on: last, questions: 0.5"),
    "hindsight-unlikely": Case("hindsight", keys="objective: unlikelihood"),
}
# Further settings, of which only an unbroken run's results are kept.
UNBROKEN = {
    name: replace(case, keys=f"max_steps: 5, {case.keys}", lines=0)
    for name, case in _SETTINGS.items()
}
CASES = STOPPED | UNBROKEN
_SEEDS = {"grpo-dr": 2, "refine": 11, "refine-two": 7}
_SEEDS |= dict.fromkeys(("ppo-lora", "ppo-zero3-two", "ppo-two", "ppo-watching", "ppo-seq2seq"), 1)
_SEEDS |= {"crystal": 17}  # Its best weights, which it exports, are from before the stop.


def _save_model(kind, folder):
    """Some sizes are odd, so that ZeRO pads. Biases and norms are what weight decay leaves out."""
    import torch
    import transformers
    from refine_core.inference.chat import CHATML
    from tokenizers import Tokenizer, decoders, models

    # With these as single tokens, ReFIne's reward varies among a random model's completions.
    stated = [f"Confidence: {score}/10" for score in range(11)]
    symbols = [*map(chr, range(32, 127)), "\n", *stated, "<|im_start|>", "<|im_end|>"]
    letters = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    letters.decoder = decoders.Fuse()
    letters.add_tokens(stated)
    letters.add_special_tokens(symbols[-2:])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        eos_token=symbols[-1],
        pad_token=symbols[-1],
        chat_template=None if kind == "seq2seq" else CHATML,
    ).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    both = {"vocab_size": len(symbols), "eos_token_id": len(symbols) - 1}
    if kind == "seq2seq":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 9, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**both, **sizes, dropout_rate=0.0)
        config.pad_token_id, config.decoder_start_token_id = len(symbols) - 1, len(symbols) - 2
        model = transformers.T5ForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "mlp_bias": True}
        sizes |= {"max_position_embeddings": 8192, "tie_word_embeddings": kind == "tied"}
        sizes |= {"bos_token_id": None, "initializer_range": 0.3}
        config = transformers.LlamaConfig(**both, **sizes)
        if kind == "experts":
            sizes |= {"intermediate_size": 8, "num_local_experts": 3, "router_aux_loss_coef": 0.1}
            config = transformers.MixtralConfig(**both, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.generation_config.eos_token_id = [*range(80, 95), len(symbols) - 1]  # Uneven lengths.
    model.save_pretrained(folder)


def _write_cases(root):
    from refine_core.data import arithmetic, flaws, stories

    makers = {"refiner": stories.step_problems, "crystal": arithmetic.choice_problems}
    makers |= {"hindsight": flaws.pair_problems}
    for name, case in CASES.items():
        _save_model(case.model, (folder := root / name) / "base")
        rows = makers.get(case.method, arithmetic.word_problems)("train", 30, 0)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "job.yaml").write_text(
            yaml.safe_dump(case.job(_SEEDS.get(name, 0)), sort_keys=False)
        )
        if case.method in ("grpo", "ppo"):
            (folder / "rewards.py").write_text(_REWARD_FILE)
        if case.deepspeed == "deepspeed.json":
            (folder / case.deepspeed).write_text(json.dumps(_OWN_DEEPSPEED))


def _write_jobs(root):
    """Each shipped job, as the release read it."""
    import refine_core

    code, read = Path(refine_core.__file__).parents[1], {}
    shutil.copytree(code / "jobs", root / "jobs", ignore=shutil.ignore_patterns("manifests"))
    (root / "jobs/package").mkdir()
    for path in (code / "refine_core/cli").glob("*.yaml"):
        shutil.copy(path, root / "jobs/package")
    for path in sorted(root.glob("jobs/*/*.yaml")):
        read[path.relative_to(root).as_posix()] = refine_core.load_job(path).model_dump(mode="json")
    (root / "jobs.json").write_text(json.dumps(read))
    shutil.copy(code / "docs/settings.md", root)


if __name__ == "__main__":
    _write_cases(Path(sys.argv[1]))
    _write_jobs(Path(sys.argv[1]))
