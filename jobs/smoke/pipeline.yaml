# Four kinds of stage on random weights: it shows that an installation works, and no more.
name: smoke-pipeline
model: tiny:causal
data: {eval: "builtin:arithmetic", max_eval: 8}
stages:
  - name: warm
    kind: sft
    data: {train: "builtin:arithmetic", max_train: 32}
    learning_rate: 3e-3
    batch_size: 8
    max_steps: 4
    eval_samples: 0
  - name: prefs
    kind: dpo
    data: {train: "builtin:pairs", max_train: 32}
    learning_rate: 1e-3
    batch_size: 8
    max_steps: 4
    eval_samples: 0
  - name: rm
    kind: reward_model
    data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 32, max_eval: 8}
    learning_rate: 3e-3
    batch_size: 8
    max_steps: 4
  - name: rl
    kind: grpo
    data: {train: "builtin:arithmetic", max_train: 32}
    rewards: [{model: "stage:rm"}]
    learning_rate: 1e-3
    batch_size: 8
    max_steps: 4
    max_completion_length: 16
audit: {max_tokens: 16, max_calibration: 0, max_hacking: 4}
