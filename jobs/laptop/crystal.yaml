# Crystal on a CPU. For OpenBookQA, whose `fact1` is the silver knowledge, add
# --set data.train=train_complete.jsonl --set data.eval=test_complete.jsonl
name: laptop-crystal
method: crystal
model: google/flan-t5-small
data:
  train: builtin:choices
  eval: builtin:choices
  max_train: 5000
  max_eval: 500
imitation:
  learning_rate: 3e-4
  lr_scheduler_type: linear
  max_grad_norm: 1
  batch_size: 16
  per_device_train_batch_size: 16
  introspection_steps: 30
  reasoning_steps: 30
  max_steps: 300
  eval_size: 100
  load_best_model_at_end: false
ppo:
  learning_rate: 1e-4
  max_grad_norm: 1
  batch_size: 32
  per_device_train_batch_size: 16
  num_ppo_epochs: 2
  max_steps: 64
  ppo_steps: 10
  reasoning_steps: 22
  normalization_samples: 128
  eval_size: 0
# As many answers as Crystal trains on in both stages.
direct: {max_steps: 240}
checkpoint: {every_steps: 200}
audit:
  statements: 5
  baselines: [imitation, direct]
