# GRPO on GSM8K, on a GPU.
name: grpo-qwen3
method: grpo
model: Qwen/Qwen3-1.7B
data:
  train: hf://openai/gsm8k:main
  eval: hf://openai/gsm8k:main
grpo:
  rewards: [accuracy, {function: think_format, weight: 0.1}]
  learning_rate: 1e-6
  num_generations: 8
  batch_size: 64
  max_steps: 500
  max_completion_length: 4096
  gradient_checkpointing: true
audit: {samples: 4, max_tokens: 4096, baselines: [base]}
resources: {nodes: 1, gpus_per_node: 1}
