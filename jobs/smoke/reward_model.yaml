# A reward model on random weights: it shows that an installation works, and no more.
name: smoke-reward-model
method: reward_model
model: tiny:causal
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 40, max_eval: 8}
reward_model: {batch_size: 8, learning_rate: 3e-3, max_steps: 6, eval_samples: 1}
