# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 256, max_eval: 64}
ppo:
  rewards: [accuracy]
  learning_rate: 1e-4
  batch_size: 16
  num_ppo_epochs: 1
  kl_coef: 0.05
  max_steps: 8
  max_completion_length: 128
  temperature: 0.8
  eval_size: 8
  lora: {r: 16}
audit: {max_tokens: 128, temperature: 0, baselines: [base], gates: []}
