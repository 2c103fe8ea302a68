# Every stage of ReFIne on random weights: it shows that an installation works, and no more.
name: smoke-refine
method: refine
model: tiny:causal
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 40, max_eval: 8}
warmup: {learning_rate: 3e-3, batch_size: 4, max_steps: 3, eval_samples: 0}
traces: {label: probability, max_tokens: 32}
sft: {learning_rate: 3e-3, batch_size: 4, max_steps: 4, eval_samples: 1}
grpo: {problems: 10, max_steps: 2, max_completion_length: 32}
audit: {max_tokens: 32, baselines: [base]}
