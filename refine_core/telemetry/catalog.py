"""Every metric that Refine exports. A run's have the labels `run` and `stage` beside their own."""

from typing import NamedTuple

PREFIX = "refine_"


class Kind(NamedTuple):
    help: str
    labels: tuple[str, ...] = ()
    lasting: bool = False
    """Whether it stays once its stage has ended."""


_SPLIT = ("split",)
CATALOG = {
    "start_timestamp_seconds": Kind("When this runner started. It has no stage.", lasting=True),
    "stage_running": Kind("1 while the stage runs.", lasting=True),
    "stage_done": Kind("1 once the stage is done.", lasting=True),
    "stage_failed": Kind(
        "1 after a fault that no restart mends. Checks have no stage.", lasting=True
    ),
    "stage_result": Kind("The counts in a finished stage's summary.", ("name",), lasting=True),
    "restarts": Kind("Times that the stage was resumed.", lasting=True),
    "audit": Kind("An audit metric's value, low or high.", ("metric", "bound"), lasting=True),
    "audit_gain": Kind(
        "The paired change of one between two models.",
        ("before", "after", "metric", "bound"),
        lasting=True,
    ),
    "audit_timestamp_seconds": Kind("When the audit was exported.", lasting=True),
    "gates_failed": Kind("How many of the audit's gates failed.", lasting=True),
    "progress_ratio": Kind("The share done of the stage's current task."),
    "progress_timestamp_seconds": Kind("When the stage last got any work done."),
    "phase_seconds_total": Kind("The first rank's time in each phase.", ("phase",)),
    "idle_seconds_total": Kind("The first rank's time waiting for tools or a rollout server."),
    "tokens_total": Kind("Tokens that were `sampled` or `trained` on.", ("kind", "rank")),
    "memory_bytes": Kind(
        "A rank's memory on the `host` or reserved on the `gpu`.", ("kind", "rank")
    ),
    "gpu_utilization_ratio": Kind("The share of the last minute that a GPU was busy.", ("rank",)),
    "step": Kind("The last step that was trained.", lasting=True),
    "loss": Kind("The loss.", _SPLIT),
    "nonfinite_loss": Kind("1 if the loss or its gradient was not a number.", lasting=True),
    "gradient_norm": Kind("The gradient's length before clipping."),
    "learning_rate": Kind("The learning rate."),
    "kl": Kind("The KL divergence from the reference model, if it has a weight."),
    "entropy": Kind("The policy's entropy for each token."),
    "value_loss": Kind("PPO's value loss."),
    "explained_variance": Kind("The share of the returns' variance that PPO's values explain."),
    "clipped_ratio": Kind("The share of tokens whose update PPO clipped."),
    "reward": Kind("The mean total reward.", _SPLIT),
    "reward_part": Kind("The mean of one part of the reward.", ("split", "part")),
    "accuracy_ratio": Kind("The share of right answers, or of a reward model's pairs.", _SPLIT),
    "accuracy_no_knowledge_ratio": Kind("Crystal's accuracy without knowledge.", _SPLIT),
    "give_up_ratio": Kind("The share of answers that make no real attempt.", _SPLIT),
    "confidence_ratio": Kind("The mean stated confidence.", _SPLIT),
    "truncated_ratio": Kind("The share of completions that were cut off.", _SPLIT),
    "unscored_ratio": Kind("The share of completions without a reward.", _SPLIT),
    "tied_groups_ratio": Kind("The share of prompts whose completions all got one reward."),
    "skipped_prompts_ratio": Kind("The share of prompts that were skipped for their ties."),
    "staleness_mean_steps": Kind("By how many steps a trained turn's weights lagged, on average."),
    "staleness_max_steps": Kind("The most that they did."),
    "episode_turns": Kind("The model's mean turns in an episode with tools.", _SPLIT),
    "episode_tool_calls": Kind("The mean calls of tools in an episode.", _SPLIT),
    "tool_error_ratio": Kind("The share of those calls that gave an error.", _SPLIT),
    "completion_tokens": Kind("The mean length of a completion."),
    "dpo_accuracy_ratio": Kind("The share of pairs that DPO's reward ranks right.", _SPLIT),
    "dpo_margin": Kind("The chosen answers' mean lead in DPO's implicit reward.", _SPLIT),
    "dpo_chosen_reward": Kind("The chosen answers' mean implicit reward.", _SPLIT),
    "dpo_rejected_reward": Kind("The rejected answers' mean implicit reward.", _SPLIT),
    "dpo_chosen_logprob": Kind("The chosen answers' mean log-probability.", _SPLIT),
    "dpo_rejected_logprob": Kind("The rejected answers' mean log-probability.", _SPLIT),
    "reward_model_margin": Kind("The chosen answers' mean lead in a reward model's score.", _SPLIT),
    "reward_model_score": Kind("The mean score that a reward model in training gives.", _SPLIT),
    "teacher_kl": Kind("A student's reverse KL divergence to its teacher, for each token.", _SPLIT),
    "checkpoint_step": Kind("The step of the newest whole checkpoint."),
    "checkpoint_timestamp_seconds": Kind("When it was stored, or else when training began."),
}

_OUTCOME = ("outcome",)
GATEWAY = {
    "gateway_decisions_total": Kind("Choices that were answered, or why not.", _OUTCOME),
    "gateway_confidence": Kind("The calibrated confidence of each choice that was sampled."),
    "gateway_reply_seconds": Kind("The time until all choices of a request were decided."),
    "gateway_open_choices": Kind("Choices that wait or are being sampled."),
    "gateway_audited_ratio": Kind("The audit's share of an outcome.", _OUTCOME),
    "gateway_unfamiliar_bound_ratio": Kind("The upper bound of the audit's unfamiliar share."),
    "gateway_threshold": Kind("The certified threshold of confidence."),
    "gateway_max_error_ratio": Kind("The error among answers that the threshold certifies."),
}
