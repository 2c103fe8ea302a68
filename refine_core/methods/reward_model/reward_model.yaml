# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 200, max_eval: 64}
reward_model: {learning_rate: 5e-4, batch_size: 8, num_train_epochs: 1, max_length: 1024, lora: {r: 16}}
audit: {gates: []}
