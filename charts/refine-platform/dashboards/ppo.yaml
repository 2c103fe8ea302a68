uid: refine-ppo
title: "Refine: PPO and Crystal"
selector: run
listedBy: refine_stage_running
panels:
  - title: Reward and KL
    description: The reward is before its normalisation and the KL penalty. The KL is for each token.
    queries:
      - expr: max by (run, split) (refine_reward{SELECTED, stage="ppo"})
        legend: "{{run}} reward, {{split}}"
      - expr: max by (run) (refine_kl{SELECTED, stage="ppo"})
        legend: "{{run}} KL"
  - title: Value loss
    queries:
      - expr: max by (run) (refine_value_loss{SELECTED})
        legend: "{{run}}"
  - title: Variance that the values explain
    description: Of the returns. At 0 or below, the value head is of no use yet.
    queries:
      - expr: max by (run) (refine_explained_variance{SELECTED})
        legend: "{{run}}"
  - title: Clipped tokens
    description: A large share means that the learning rate or num_ppo_epochs is too high.
    unit: percentunit
    queries:
      - expr: max by (run) (refine_clipped_ratio{SELECTED})
        legend: "{{run}}"
  - title: "Crystal: accuracy with and without knowledge"
    unit: percentunit
    queries:
      - expr: max by (run, split) (refine_accuracy_ratio{SELECTED, stage="ppo"})
        legend: "{{run}} with, {{split}}"
      - expr: max by (run, split) (refine_accuracy_no_knowledge_ratio{SELECTED})
        legend: "{{run}} without, {{split}}"
  - title: "Crystal: audited gain from knowledge"
    description: With the ends of its 95% interval. The latest audit of each run counts.
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, bound) (last_over_time(refine_audit{SELECTED, metric="knowledge_gain"}[$__range])
          and on (run, pod) topk by (run) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED}[$__range])))
        legend: "{{run}} {{bound}}"
