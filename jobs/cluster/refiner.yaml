# REFINER at the paper's base size, on MAWPS and SVAMP; what is not named here is the paper's too.
# For the large generator, set model to allenai/unifiedqa-t5-large. The critic stays as it is.
name: refiner-t5-base
method: refiner
model: allenai/unifiedqa-t5-base
task: math
data:
  train: s3://data/mawps/train.csv
  eval: s3://data/svamp/dev.csv
critic: {model: allenai/unifiedqa-t5-base, per_device_train_batch_size: 16}
warmup: {per_device_train_batch_size: 16}
loop: {per_device_train_batch_size: 16}
# Only with `ppo` in audit.baselines. The paper gives no settings for it.
ppo: {learning_rate: 2e-6, batch_size: 64, num_train_epochs: 5, max_completion_length: 128}
checkpoint: {every_steps: 500}
resources: {nodes: 1, gpus_per_node: 1}
