"""Which of a trainer's logged values go to Prometheus, and under which names."""

import re
from collections.abc import Mapping

from refine_core.telemetry import meter
from refine_core.telemetry.catalog import CATALOG

_NAMES = {
    "loss": "loss",
    "grad_norm": "gradient_norm",
    "learning_rate": "learning_rate",
    "kl": "kl",
    "entropy": "entropy",
    "reward": "reward",
    "rewards/accuracy/mean": "accuracy_ratio",
    "rewards/correctness/mean": "accuracy_ratio",
    "accuracy": "accuracy_ratio",
    "accuracy_no_knowledge": "accuracy_no_knowledge_ratio",
    "loss/value": "value_loss",
    "explained_variance": "explained_variance",
    "clip_ratio": "clipped_ratio",
    "give_up_rate": "give_up_ratio",
    "mean_confidence": "confidence_ratio",
    "completions/clipped_ratio": "truncated_ratio",
    "unscored": "unscored_ratio",
    "tools/turns": "episode_turns",
    "tools/call_frequency": "episode_tool_calls",
    "tools/failure_frequency": "tool_error_ratio",
    "frac_reward_zero_std": "tied_groups_ratio",
    "frac_prompts_skipped": "skipped_prompts_ratio",
    "staleness/mean": "staleness_mean_steps",
    "staleness/max": "staleness_max_steps",
    "completions/mean_length": "completion_tokens",
    "rewards/accuracies": "dpo_accuracy_ratio",
    "rewards/margins": "dpo_margin",
    "rewards/chosen": "dpo_chosen_reward",
    "rewards/rejected": "dpo_rejected_reward",
    "logps/chosen": "dpo_chosen_logprob",
    "logps/rejected": "dpo_rejected_logprob",
    "margin": "reward_model_margin",
    "mean_reward": "reward_model_score",
    "teacher_kl": "teacher_kl",
}


def export(values: Mapping[str, float | None], split: str) -> None:
    """What a user's reward logs is left out, since nothing bounds its names."""
    for key, value in values.items():
        if value is None:
            continue
        if part := re.fullmatch("rewards/(.+)/mean", key):
            meter.record("reward_part", value, split, part[1])
        if (name := _NAMES.get(key)) and CATALOG[name].labels:
            meter.record(name, value, split)
        elif name and split == "train":
            meter.record(name, value)
