# Long enough for random weights to learn to state a confidence, so that every panel has data.
name: pair
method: refine
model: tiny:causal
precision: fp32
deepspeed: zero2
data: {train: "s3://data/sums.jsonl", max_eval: 8}
warmup: {learning_rate: 3e-3, batch_size: 4, max_steps: 60, eval_samples: 0}
traces: {label: probability}
sft: {learning_rate: 3e-3, batch_size: 4, max_steps: 240, eval_samples: 0}
grpo:
  problems: 20
  max_steps: 6
  max_completion_length: 640
  beta: 0.01
  eval_size: 2
  max_staleness: 1
  skip_tied_prompts: true
audit: {max_tokens: 640, temperature: 0}
checkpoint: {every_steps: 20}
resources: {nodes: 2}
