# A model learns to use a calculator, on a CPU. Run it from the repository. SFT shows it the call on
# four kinds of story. GRPO then has ten kinds, and rewards only a right final answer.
name: laptop-calculator
method: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:large_numbers
  eval: builtin:large_numbers
  max_train: 1000
  max_eval: 200
sft:
  data: builtin:calculations
  learning_rate: 2e-4
  batch_size: 8
  per_device_train_batch_size: 8
  max_steps: 10
  warmup_steps: 2
  eval_size: 0
grpo:
  tools: [jobs/laptop/tools.py:calculator]
  max_turns: 2
  max_tool_output: 100
  learning_rate: 2e-5
  batch_size: 32
  per_device_train_batch_size: 32
  num_generations: 8
  max_steps: 20
  max_completion_length: 64
  eval_size: 0
audit:
  max_tokens: 64
  temperature: 0
  batch_size: 100
  baselines: [sft]
