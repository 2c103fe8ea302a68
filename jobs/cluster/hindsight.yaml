# Chain of Hindsight with the paper's data, batches, masking and weight of general text.
# For its model too, set model to EleutherAI/gpt-j-6b and chat_template to chatml.
name: hindsight-qwen3
method: hindsight
model: Qwen/Qwen3-8B
data:
  train:
    - {name: dialogue, path: "hf://Anthropic/hh-rlhf"}
    - {name: summaries, path: "s3://data/summarize_from_feedback/train.jsonl"}
    - {name: webgpt, path: "s3://data/webgpt_comparisons/train.jsonl"}
  eval:
    - {name: dialogue, path: "hf://Anthropic/hh-rlhf"}
    - {name: summaries, path: "s3://data/summarize_from_feedback/validation.jsonl"}
  max_eval: 2000
hindsight:
  learning_rate: 1e-5
  batch_size: 512
  per_device_train_batch_size: 4
  warmup_steps: 0.03
  lr_scheduler_type: cosine
  gradient_checkpointing: true
  eval_size: 256
  general_text:
    data: s3://data/pile/sample.jsonl
    batch_size: 2048
    max_length: 1024
judge: {url: "http://refine-judge:8000/v1", model: Qwen/QwQ-32B}
audit: {temperature: 1, baselines: [base], max_probed: 500}
deepspeed: zero3
resources: {nodes: 2, gpus_per_node: 8}
