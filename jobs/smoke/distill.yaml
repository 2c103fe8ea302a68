# Distillation on random weights: it shows that an installation works, and no more. The teacher is
# a copy of the student, so there is little to learn.
name: smoke-distill
method: distill
model: tiny:causal
teacher: {model: "tiny:causal"}
data: {train: "builtin:arithmetic", eval: "builtin:arithmetic", max_train: 32, max_eval: 8}
distill:
  batch_size: 8
  max_steps: 4
  max_completion_length: 24
audit: {max_tokens: 24}
