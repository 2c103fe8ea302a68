# PPO on a CPU, with the grader as its reward. The task and the model are those of grpo.yaml.
name: laptop-ppo
method: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:extremes
  eval: builtin:extremes
  max_eval: 200
ppo:
  rewards: [accuracy]
  learning_rate: 2e-5
  batch_size: 16
  per_device_train_batch_size: 16
  # One pass and no reference model keep a step short.
  num_ppo_epochs: 1
  kl_coef: 0
  # The value head starts at zero, so let the reward reach each token in full.
  lam: 1
  max_steps: 80
  max_completion_length: 32
  temperature: 0.8
  eval_steps: 20
audit:
  max_tokens: 64
  temperature: 0
  batch_size: 64
  baselines: [base]
