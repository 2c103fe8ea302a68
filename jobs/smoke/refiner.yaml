# REFINER on random weights: it shows that an installation works, and no more.
name: smoke-refiner
method: refiner
model: tiny:seq2seq
data: {train: "builtin:steps", eval: "builtin:steps", max_train: 40, max_eval: 8}
warmup: {share: 1, batch_size: 8, learning_rate: 3e-3, max_steps: 4, eval_samples: 0}
critic_data: {perturbed: 2, tries: 0}
critic: {batch_size: 8, learning_rate: 3e-3, max_steps: 4, eval_samples: 0}
loop: {batch_size: 4, learning_rate: 1e-3, max_steps: 4, max_completion_length: 12}
audit: {max_tokens: 80, oracle_rounds: 2}
