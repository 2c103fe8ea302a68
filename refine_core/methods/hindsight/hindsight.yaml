# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 200, max_eval: 32}
hindsight: {learning_rate: 5e-4, batch_size: 8, num_train_epochs: 1, max_length: 1024, lora: {r: 16}}
audit: {max_tokens: 96, temperature: 0, gates: []}
