# PPO on a CPU, with the grader as its reward. The model learns to name one of the choices, which
# brings it up to chance. It is too small to learn the arithmetic.
name: laptop-ppo
method: ppo
model: google/flan-t5-small
data:
  train: builtin:choices
  eval: builtin:choices
  max_train: 1000
  max_eval: 200
ppo:
  rewards: [accuracy]
  learning_rate: 1e-4
  batch_size: 32
  per_device_train_batch_size: 16
  num_ppo_epochs: 2
  max_steps: 20
  max_completion_length: 8
  eval_steps: 10
audit:
  max_tokens: 8
  temperature: 0
  baselines: [base]
