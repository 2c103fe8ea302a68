# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 200, max_eval: 64}
warmup: &sft
  learning_rate: 1e-3
  batch_size: 4
  num_train_epochs: 1
  max_length: 1024
  eval_size: 4
  lora: {r: 16}
traces: {label: probability, max_tokens: 448}
sft: *sft
grpo:
  problems: 20
  learning_rate: 5e-5
  batch_size: 8
  max_steps: 2
  max_completion_length: 448
  eval_size: 2
  lora: {r: 16}
audit: {max_tokens: 448, temperature: 0.6, gates: []}
