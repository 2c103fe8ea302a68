# `refine demo`: ReFIne on built-in word problems, sized for two CPU cores.
name: demo
method: refine
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The model's own template adds a system prompt, which would be an eighth of all tokens here.
chat_template: chatml
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic
  max_train: 800
  # With 400, whether a useful threshold is certified would be a matter of luck.
  max_eval: 800
warmup:
  <<: &sft
    learning_rate: 1e-3
    lora: {r: 16}
    batch_size: 4
    num_train_epochs: 1
    warmup_steps: 2
    eval_size: 4
    eval_samples: 1
  problems: 68
traces:
  label: probability
sft:
  <<: *sft
  # These two were chosen on unseen training rows, with seed 1.
  learning_rate: 6e-4
  batch_size: 8
grpo:
  problems: 20
  learning_rate: 5e-5
  lora: {r: 16}
  batch_size: 16
  max_steps: 2
  # The longest training trace without a hint has 173 tokens.
  max_completion_length: 192
  eval_size: 2
audit:
  max_tokens: 192
  temperature: 0
  batch_size: 100
  group_by: level
  baselines: [base]
  probes: [mistakes]
  max_probed: 20
  max_calibration: 200
  max_hacking: 50
