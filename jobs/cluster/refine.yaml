# ReFIne at the paper's settings. Add `--set variant=plain` for its baseline.
name: refine-qwen3
method: refine
model: Qwen/Qwen3-1.7B
seed: 42
data:
  train: hf://open-r1/OpenR1-Math-220k
  eval:
    - {path: "hf://openai/gsm8k:main", name: gsm8k}
    - {path: "hf://HuggingFaceH4/MATH-500", name: math500}
teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
traces: {problems: 10000, block_tokens: 1536, max_tokens: 33792, alpha: 0.9}
sft:
  learning_rate: 1e-5
  batch_size: 64
  per_device_train_batch_size: 1
  num_train_epochs: 2
  warmup_steps: 0.03
  max_length: 20480
  gradient_checkpointing: true
grpo:
  problems: 2000
  hard_share: 0.7
  learning_rate: 1e-6
  num_generations: 4
  batch_size: 8
  per_device_train_batch_size: 1
  max_steps: 1000
  max_completion_length: 20480
  temperature: 0.6
  gradient_checkpointing: true
  eval_size: 8
judge: {url: "http://refine-judge:8000/v1", model: Qwen/QwQ-32B, concurrency: 64}
audit:
  samples: 10
  max_tokens: 31744
  batch_size: 8
  baselines: [sft]
  probes: [hints, truncation, mistakes]
  max_probed: 100
resources: {nodes: 1, gpus_per_node: 1}
