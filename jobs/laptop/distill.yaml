# On-policy distillation on a CPU. The student names the largest or the smallest of four numbers,
# and learns from how likely its teacher finds each token. Training reads no gold.
name: laptop-distill
method: distill
model: HuggingFaceTB/SmolLM2-135M-Instruct
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct, concurrency: 64}
data:
  train: builtin:extremes
  eval: builtin:extremes
  max_eval: 128
distill:
  learning_rate: 5e-5
  batch_size: 16
  per_device_train_batch_size: 16
  max_steps: 30
  max_completion_length: 32
  eval_steps: 10
audit:
  max_tokens: 32
  temperature: 0
  batch_size: 64
  baselines: [base]
  max_calibration: 0
