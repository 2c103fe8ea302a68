# SFT on random weights: it shows that an installation works, and no more.
name: smoke-sft
method: sft
model: tiny:causal
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 64, max_eval: 8}
sft: {learning_rate: 3e-3, batch_size: 8, max_steps: 20, eval_steps: 10}
audit: {max_tokens: 48, baselines: [base]}
