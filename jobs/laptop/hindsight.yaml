# Chain of Hindsight on a CPU. docs/hindsight.md shows the same job on your own pairs.
name: laptop-hindsight
method: hindsight
model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: chatml
data:
  train: builtin:pairs
  eval: builtin:pairs
  max_eval: 200
hindsight:
  learning_rate: 2e-4
  batch_size: 16
  per_device_train_batch_size: 8
  warmup_steps: 5
  max_length: 256
  eval_steps: 25
  eval_samples: 0
# Greedy answers hide what the bad marker does: it spreads its chances over many wrong ones.
audit: {max_tokens: 48, temperature: 1, batch_size: 100}
