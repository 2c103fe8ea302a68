# A whole recipe with LoRA on a CPU: SFT, DPO, a reward model, then GRPO on that model's scores and
# on right answers. The report compares each stage's model with the one before it.
name: laptop-pipeline
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {eval: "builtin:arithmetic", max_eval: 64}
stages:
  - name: warm
    kind: sft
    data: {train: "builtin:arithmetic", max_train: 160}
    learning_rate: 5e-4
    lora: {r: 16}
    batch_size: 8
    warmup_steps: 2
    eval_size: 8
    eval_samples: 0
  - name: prefs
    kind: dpo
    data: {train: "builtin:pairs", max_train: 104}
    learning_rate: 1e-4
    lora: {r: 16}
    loss_type: [sigmoid, sft]
    batch_size: 8
    eval_size: 8
    eval_samples: 0
  - name: rm
    kind: reward_model
    data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 168, max_eval: 48}
    learning_rate: 5e-4
    lora: {r: 16}
    batch_size: 8
    eval_size: 8
    # RL on a reward model that is no better than a coin would be wasted.
    audit: {gates: [preference_accuracy>=0.6]}
  - name: rl
    kind: grpo
    data: {train: "builtin:arithmetic", max_train: 160}
    rewards: [accuracy, {model: "stage:rm", weight: 0.05}]
    learning_rate: 5e-5
    lora: {r: 16}
    batch_size: 16
    max_steps: 8
    max_completion_length: 64
    temperature: 0.8
    eval_size: 8
audit: {max_tokens: 96, temperature: 0, batch_size: 64, max_calibration: 0, max_probed: 8}
