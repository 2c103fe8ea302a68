# Crystal at the settings of its authors' large model; what is not named here has them by default.
# Push each data set in UnifiedQA's format. eval/experiments/crystal.py audits on all 25.
name: crystal-t5-large
method: crystal
model: google-t5/t5-large
data:
  train:
    - {name: openbookqa, path: "s3://data/unifiedqa/openbookqa/train.tsv"}
    - {name: arc_easy, path: "s3://data/unifiedqa/arc_easy/train.tsv"}
    - {name: arc_hard, path: "s3://data/unifiedqa/arc_hard/train.tsv"}
    - {name: ai2_science_elementary, path: "s3://data/unifiedqa/ai2_science_elementary/train.tsv"}
    - {name: ai2_science_middle, path: "s3://data/unifiedqa/ai2_science_middle/train.tsv"}
    - {name: commonsenseqa, path: "s3://data/unifiedqa/commonsenseqa/train.tsv"}
    - {name: qasc, path: "s3://data/unifiedqa/qasc/train.tsv"}
    - {name: piqa, path: "s3://data/unifiedqa/piqa/train.tsv"}
    - {name: social_iqa, path: "s3://data/unifiedqa/social_iqa/train.tsv"}
    - {name: winogrande_xl, path: "s3://data/unifiedqa/winogrande_xl/train.tsv"}
  eval:
    - {name: openbookqa, path: "s3://data/unifiedqa/openbookqa/dev.tsv"}
    - {name: commonsenseqa, path: "s3://data/unifiedqa/commonsenseqa/dev.tsv"}
    - {name: sciq, path: "s3://data/unifiedqa/sciq/dev.tsv"}
    - {name: copa, path: "s3://data/unifiedqa/copa/dev.tsv"}
teacher: {url: "http://refine-teacher:8000/v1", model: Qwen/Qwen3-8B, concurrency: 64}
imitation: {max_steps: 50000, per_device_train_batch_size: 8}
ppo: {max_steps: 31250, per_device_train_batch_size: 8}
judge: {url: "http://refine-judge:8000/v1", model: Qwen/QwQ-32B, concurrency: 64}
audit: {baselines: [imitation, direct], max_probed: 500}
checkpoint: {every_steps: 500}
deepspeed: zero2
resources: {nodes: 1, gpus_per_node: 8}
