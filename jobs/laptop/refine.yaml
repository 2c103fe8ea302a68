# ReFIne on a CPU, with no teacher. For your own problems with worked solutions, such as GSM8K's:
#   refine run jobs/laptop/refine.yaml --set data.train=train.jsonl --set data.eval=test.jsonl
name: laptop-refine
method: refine
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
data:
  train: builtin:arithmetic
  eval: builtin:arithmetic
  max_train: 200
  max_eval: 64
warmup: &sft
  learning_rate: 1e-3
  lora: {r: 16}
  batch_size: 4
  num_train_epochs: 1
  warmup_steps: 2
  max_length: 640
  eval_size: 4
  eval_samples: 1
traces:
  # One forward pass for each problem. `pass_rate` is fairer to other routes, and far slower.
  label: probability
  max_tokens: 448
sft: *sft
grpo:
  problems: 20
  max_steps: 2
  learning_rate: 5e-5
  lora: {r: 16}
  batch_size: 8
  per_device_train_batch_size: 2
  max_completion_length: 448
  eval_size: 2
audit:
  max_tokens: 448
  # As in GRPO. With greedy decoding, so small a model repeats a line until it is cut off.
  temperature: 0.6
  batch_size: 32
