# On-policy distillation on GSM8K, on a GPU, from the platform's teacher on vLLM.
name: distill-qwen3
method: distill
model: Qwen/Qwen3-1.7B
teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
data:
  train: hf://openai/gsm8k:main
  eval: hf://openai/gsm8k:main
distill:
  learning_rate: 1e-5
  batch_size: 64
  max_steps: 200
  max_completion_length: 4096
  gradient_checkpointing: true
audit: {samples: 4, max_tokens: 4096, baselines: [base]}
resources: {nodes: 1, gpus_per_node: 1}
