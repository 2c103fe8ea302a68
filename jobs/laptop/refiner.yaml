# REFINER on a CPU. For MAWPS and SVAMP, add --set data.train=train.csv --set data.eval=dev.csv
name: laptop-refiner
method: refiner
model: google/flan-t5-small
task: math
data:
  train: builtin:steps
  eval: builtin:steps
held_out: 64
warmup:
  <<: &short
    learning_rate: 1e-3
    warmup_steps: 10
    per_device_train_batch_size: 16
    dropout: false
    load_best_model_at_end: false
  share: 1
  num_train_epochs: 1
critic_data: {perturbed: 2, second_edit: 0, tries: 1, max_problems: 600, max_tokens: 48}
critic:
  <<: *short
  model: warmup
  max_steps: 110
loop:
  <<: *short
  turns: 2
  max_steps: 215
  top_p: 0.9
  max_completion_length: 48
  perturb_right_tries: 1
# Only with `ppo` in audit.baselines.
ppo: {learning_rate: 1e-5, per_device_train_batch_size: 16, max_steps: 30, max_completion_length: 48}
checkpoint: {every_steps: 100}
