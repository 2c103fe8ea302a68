# DPO with LoRA on a CPU. docs/dpo.md shows the same job on your own pairs.
name: laptop-dpo
method: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:pairs
  eval: builtin:pairs
  max_train: 320
  max_eval: 64
dpo:
  learning_rate: 2e-4
  lora: {r: 16}
  # Alone, `sigmoid` may make the better answers less likely too. `sft` holds them up.
  loss_type: [sigmoid, sft]
  batch_size: 8
  per_device_train_batch_size: 8
  warmup_steps: 3
  max_length: 256
  eval_size: 16
  eval_steps: 20
  eval_samples: 0
audit:
  max_tokens: 96
  temperature: 0
  batch_size: 64
  max_calibration: 0
  baselines: [base]
