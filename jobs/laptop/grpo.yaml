# GRPO with LoRA on a CPU, with a built-in reward and one of our own. Run it from the repository.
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
    - {function: "jobs/laptop/rewards.py:brevity", weight: 0.5}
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
