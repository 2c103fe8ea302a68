# What `refine init` starts from.
model: google/flan-t5-small
task: math
data: {train: "builtin:steps", eval: "builtin:steps", max_train: 400, max_eval: 64}
warmup: {share: 1, learning_rate: 1e-3, num_train_epochs: 2}
critic_data: {perturbed: 2, tries: 1}
critic: {learning_rate: 1e-3, num_train_epochs: 1}
loop: {learning_rate: 3e-4, batch_size: 8, max_steps: 10, max_completion_length: 64}
audit: {max_tokens: 64, gates: []}
