# `refine demo`: ReFIne on built-in word problems, sized for two CPU cores.
name: demo
method: refine
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The model's own template adds a system prompt, which would be a sixth of all tokens here.
chat_template: chatml
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic
  max_train: 400
  max_eval: 200
warmup:
  problems: 64
  learning_rate: 1e-4
  batch_size: 4
  num_train_epochs: 1
  warmup_steps: 2
  eval_size: 4
  eval_samples: 1
traces:
  label: probability
sft:
  learning_rate: 1e-4
  batch_size: 4
  num_train_epochs: 1
  warmup_steps: 2
  eval_size: 8
  eval_steps: 50
  eval_samples: 1
grpo:
  problems: 20
  max_steps: 2
  batch_size: 16
  max_completion_length: 160
  eval_size: 2
checkpoint: {every_steps: 50, keep: 1}
audit:
  max_tokens: 160
  temperature: 0
  batch_size: 200
  group_by: level
  baselines: [base]
