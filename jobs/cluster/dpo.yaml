# Full fine-tuning with DPO, on the GPUs of one node.
name: dpo-qwen3
method: dpo
model: Qwen/Qwen3-1.7B
data:
  train: hf://HuggingFaceH4/ultrafeedback_binarized::train_prefs
  eval: hf://HuggingFaceH4/ultrafeedback_binarized::test_prefs
  max_eval: 1000
dpo:
  learning_rate: 1e-6
  beta: 0.1
  batch_size: 128
  warmup_steps: 0.1
  lr_scheduler_type: cosine
  max_length: 2048
  gradient_checkpointing: true
  eval_size: 256
audit: {max_tokens: 2048, baselines: [base]}
resources: {nodes: 1, gpus_per_node: 8}
