# DPO on random weights: it shows that an installation works, and no more.
name: smoke-dpo
method: dpo
model: tiny:causal
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 40, max_eval: 8}
dpo: {learning_rate: 1e-3, batch_size: 8, max_steps: 6, eval_steps: 3, eval_samples: 1}
audit: {max_tokens: 24, temperature: 0, baselines: [base]}
