# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 256, max_eval: 64}
sft: {learning_rate: 5e-4, batch_size: 8, num_train_epochs: 1, max_length: 1024, lora: {r: 16}}
audit: {max_tokens: 256, temperature: 0, baselines: [base], gates: []}
