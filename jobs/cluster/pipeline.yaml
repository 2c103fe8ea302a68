# Post-training in one job, on the GPUs of one node: chats, preferences, then RL on a reward model.
name: pipeline-qwen3
model: Qwen/Qwen3-1.7B
data:
  eval: hf://openai/gsm8k:main
stages:
  - name: warm
    kind: sft
    data:
      train: {path: "hf://HuggingFaceH4/ultrachat_200k::train_sft", ignore_columns: prompt}
      max_train: 20000
    learning_rate: 1e-5
    batch_size: 128
    warmup_steps: 0.03
    max_length: 4096
    gradient_checkpointing: true
  - name: prefs
    kind: dpo
    data: hf://HuggingFaceH4/ultrafeedback_binarized::train_prefs
    batch_size: 128
    warmup_steps: 0.1
    max_length: 2048
    gradient_checkpointing: true
  - name: rm
    kind: reward_model
    model: stage:warm
    data:
      train: hf://HuggingFaceH4/ultrafeedback_binarized::train_prefs
      eval: hf://HuggingFaceH4/ultrafeedback_binarized::test_prefs
    learning_rate: 1e-5
    batch_size: 128
    max_length: 4096
    gradient_checkpointing: true
    audit: {gates: [preference_accuracy>=0.65]}
  - name: rl
    kind: grpo
    data: hf://openai/gsm8k:main
    rewards: [accuracy, {model: "stage:rm", weight: 0.1}]
    num_generations: 8
    batch_size: 128
    max_steps: 300
    max_completion_length: 2048
    beta: 0.02
    gradient_checkpointing: true
audit: {samples: 4, max_tokens: 2048}
resources: {nodes: 1, gpus_per_node: 8}
