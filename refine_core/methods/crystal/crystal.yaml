# What `refine init` starts from.
model: google/flan-t5-small
data: {train: "builtin:choices", eval: "builtin:choices", max_train: 400, max_eval: 64}
imitation: {learning_rate: 3e-4, batch_size: 16, max_steps: 40, introspection_steps: 10, reasoning_steps: 10}
ppo: {batch_size: 16, max_steps: 8, ppo_steps: 4, reasoning_steps: 4, normalization_samples: 64}
audit: {statements: 3, baselines: [imitation], gates: []}
