# Full fine-tuning on conversations, on a GPU.
name: sft-qwen3
method: sft
model: Qwen/Qwen3-1.7B
data:
  train: hf://HuggingFaceH4/ultrachat_200k::train_sft
  eval: hf://HuggingFaceH4/ultrachat_200k::test_sft
  max_train: 50000
  max_eval: 500
sft:
  learning_rate: 1e-5
  batch_size: 64
  warmup_steps: 0.03
  max_length: 4096
  gradient_checkpointing: true
audit: {max_tokens: 2048, baselines: [base]}
resources: {nodes: 1, gpus_per_node: 1}
