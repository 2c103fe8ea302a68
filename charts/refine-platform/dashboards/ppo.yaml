uid: refine-ppo
title: "Refine: PPO and Crystal"
selector: run
listedBy: refine_stage_running
panels:
  - title: Reward and KL
    description: The reward is before its normalisation and the KL penalty. The KL is for each token.
    queries:
      - expr: max by (run, stage, split) (refine_reward{SELECTED} and on (run, stage) refine_value_loss{SELECTED})
        legend: "{{run}} {{stage}} reward, {{split}}"
      - expr: max by (run, stage) (refine_kl{SELECTED} and on (run, stage) refine_value_loss{SELECTED})
        legend: "{{run}} {{stage}} KL"
  - title: Value loss
    queries:
      - expr: max by (run, stage) (refine_value_loss{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Variance that the values explain
    description: Of the returns. At 0 or below, the value head is of no use yet.
    queries:
      - expr: max by (run, stage) (refine_explained_variance{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Clipped tokens
    description: A large share means that the learning rate or num_ppo_epochs is too high.
    unit: percentunit
    queries:
      - expr: max by (run, stage) (refine_clipped_ratio{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: "Crystal: accuracy with and without knowledge"
    unit: percentunit
    queries:
      - expr: max by (run, stage, split) (refine_accuracy_ratio{SELECTED} and on (run, stage) refine_accuracy_no_knowledge_ratio{SELECTED})
        legend: "{{run}} {{stage}} with, {{split}}"
      - expr: max by (run, stage, split) (refine_accuracy_no_knowledge_ratio{SELECTED})
        legend: "{{run}} {{stage}} without, {{split}}"
  - title: "Crystal: audited gain from knowledge"
    description: With the ends of its 95% interval. The latest audit of each run counts.
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, stage, bound) (last_over_time(refine_audit{SELECTED, metric="knowledge_gain"}[$__range])
          and on (run, stage, pod) topk by (run, stage) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED}[$__range])))
        legend: "{{run}} {{stage}} {{bound}}"
