# GRPO on a CPU, with a built-in reward and one of our own. Run it from the repository.
# The model learns to name the largest or the smallest of four numbers. It starts a little above
# chance, and its answers already end in time, so what it gains is right answers.
name: laptop-grpo
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:extremes
  eval: builtin:extremes
  max_eval: 200
grpo:
  rewards:
    - accuracy
    - {function: "jobs/laptop/rewards.py:brevity", weight: 0.1}
  # Scaled by its own spread, a group of wrong answers would push as hard for brevity as another
  # does for accuracy.
  scale_rewards: none
  learning_rate: 2e-5
  batch_size: 32
  per_device_train_batch_size: 32
  num_generations: 8
  max_steps: 100
  max_completion_length: 32
  temperature: 0.8
  eval_steps: 25
audit:
  max_tokens: 64
  temperature: 0
  batch_size: 64
  baselines: [base]
