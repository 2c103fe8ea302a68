# GRPO with LoRA on a CPU, with a built-in reward and one of our own. Run it from the repository.
# Twelve steps show the stage at work, and are too few to raise the accuracy.
name: laptop-grpo
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic
  max_train: 128
  max_eval: 64
grpo:
  rewards:
    - accuracy
    - {function: "jobs/laptop/rewards.py:brevity", weight: 0.1}
  # Scaled by its own spread, a group of wrong answers would push as hard for brevity as another
  # does for accuracy, and the model would stop working problems out.
  scale_rewards: none
  learning_rate: 2e-4
  lora: {r: 16}
  batch_size: 16
  num_generations: 4
  max_steps: 12
  max_completion_length: 96
  temperature: 0.8
  eval_size: 8
  eval_steps: 6
audit:
  max_tokens: 96
  temperature: 0
  batch_size: 64
  baselines: [base]
