# SFT with LoRA on a CPU. data.train may hold conversations, or problems with worked solutions.
name: laptop-sft
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic
  max_train: 256
  max_eval: 64
sft:
  learning_rate: 5e-4
  lora: {r: 16}
  batch_size: 8
  warmup_steps: 2
  max_length: 512
  eval_size: 16
  eval_steps: 10
audit:
  max_tokens: 192
  temperature: 0
  batch_size: 64
  baselines: [base]
