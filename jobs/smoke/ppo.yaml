# PPO on random weights: it shows that an installation works, and no more.
name: smoke-ppo
method: ppo
model: tiny:causal
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 32, max_eval: 8}
ppo:
  rewards: [accuracy, {function: think_format, weight: 0.2}]
  batch_size: 8
  num_ppo_epochs: 2
  max_steps: 4
  max_completion_length: 24
  # Random weights answer nothing right, but they can learn to end in time.
  soft_punish_cache: 0.9
audit: {max_tokens: 24}
