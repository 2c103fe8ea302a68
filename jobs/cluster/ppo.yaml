# PPO on GSM8K, on a GPU.
name: ppo-qwen3
method: ppo
model: Qwen/Qwen3-1.7B
data:
  train: hf://openai/gsm8k:main
  eval: hf://openai/gsm8k:main
ppo:
  rewards: [accuracy, {function: think_format, weight: 0.1}]
  learning_rate: 1e-6
  batch_size: 256
  num_mini_batches: 4
  num_ppo_epochs: 1
  per_device_train_batch_size: 1
  kl_coef: 0.001
  # A reward at the end must reach back over thousands of tokens.
  lam: 1
  max_steps: 200
  max_completion_length: 4096
  gradient_checkpointing: true
audit: {samples: 4, max_tokens: 4096, baselines: [base]}
checkpoint: {every_steps: 10}
resources: {nodes: 1, gpus_per_node: 1}
