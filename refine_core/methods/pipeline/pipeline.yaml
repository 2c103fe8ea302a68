# What `refine init` starts from.
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 256, max_eval: 64}
stages:
  - {name: warm, kind: sft, learning_rate: 5e-4, batch_size: 8, max_length: 1024, lora: {r: 16}}
  - name: rl
    kind: grpo
    rewards: [accuracy]
    learning_rate: 1e-4
    batch_size: 16
    max_steps: 12
    max_completion_length: 128
    temperature: 0.8
    eval_size: 8
    lora: {r: 16}
audit: {max_tokens: 128, temperature: 0, gates: []}
