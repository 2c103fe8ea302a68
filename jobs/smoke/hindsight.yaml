# Chain of Hindsight on random weights: it shows that an installation works, and no more.
name: smoke-hindsight
method: hindsight
model: tiny:causal
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 40, max_eval: 8}
hindsight: {batch_size: 8, learning_rate: 3e-3, max_steps: 6, eval_samples: 1}
audit: {max_tokens: 24, temperature: 0}
