# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:extremes", eval: "builtin:extremes", max_train: 256, max_eval: 64}
teacher: {model: HuggingFaceTB/SmolLM2-360M-Instruct}
distill:
  mode: on_policy
  learning_rate: 3e-4
  batch_size: 16
  max_steps: 12
  max_completion_length: 32
  eval_size: 16
  lora: {r: 16}
audit: {max_tokens: 32, temperature: 0, baselines: [base], gates: []}
