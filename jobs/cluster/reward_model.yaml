# A reward model on Anthropic's human preferences. One epoch is usual, as a second one overfits.
name: reward-model-qwen3
method: reward_model
model: Qwen/Qwen3-8B
data:
  train: "hf://Anthropic/hh-rlhf"
  eval: "hf://Anthropic/hh-rlhf"
  max_eval: 4000
reward_model:
  learning_rate: 5e-6
  batch_size: 256
  per_device_train_batch_size: 4
  warmup_steps: 0.03
  lr_scheduler_type: cosine
  max_length: 2048
  center_rewards_coefficient: 0.01
  gradient_checkpointing: true
  eval_size: 256
audit: {gates: [preference_accuracy_over_length>0]}
deepspeed: zero3
resources: {nodes: 1, gpus_per_node: 8}
