# A reward model on a CPU. docs/reward-model.md shows the same job on human preferences.
name: laptop-reward-model
method: reward_model
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
data:
  train: builtin:pairs
  eval: builtin:pairs
  max_train: 600
  max_eval: 200
reward_model:
  learning_rate: 1e-4
  batch_size: 8
  per_device_train_batch_size: 8
  warmup_steps: 0.1
  max_length: 512
  center_rewards_coefficient: 0.01
  eval_steps: 100
