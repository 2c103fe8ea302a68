# What `refine init` starts from.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: "builtin:pairs", eval: "builtin:pairs", max_train: 256, max_eval: 64}
dpo: {learning_rate: 1e-4, beta: 0.1, loss_type: [sigmoid, sft], batch_size: 8, max_length: 1024, lora: {r: 16}}
audit: {max_tokens: 96, temperature: 0, baselines: [base], gates: []}
