# Crystal on random weights: it shows that an installation works, and no more.
name: smoke-crystal
method: crystal
model: tiny:seq2seq
data: {train: "builtin:choices", eval: "builtin:choices", max_train: 48, max_eval: 8}
max_knowledge_tokens: 48
imitation: {batch_size: 8, learning_rate: 1e-3, max_steps: 8, introspection_steps: 2, reasoning_steps: 2}
ppo:
  batch_size: 8
  num_ppo_epochs: 2
  max_steps: 4
  ppo_steps: 2
  reasoning_steps: 2
  max_completion_length: 12
  normalization_samples: 16
audit: {max_tokens: 12, statements: 3, baselines: [imitation]}
