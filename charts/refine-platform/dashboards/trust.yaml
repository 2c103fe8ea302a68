uid: refine-trust
title: "Refine: rewards and trust"
selector: run
listedBy: refine_stage_running
panels:
  - title: Reward
    description: "`eval` is measured on held-out problems."
    queries:
      - expr: max by (run, stage, split) (refine_reward{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: Parts of the reward
    queries:
      - expr: max by (run, stage, part) (refine_reward_part{SELECTED, split="train"})
        legend: "{{run}} {{stage}} {{part}}"
  - title: Accuracy and stated confidence
    description: The two should be close. Reward that rises while accuracy falls is being hacked.
    unit: percentunit
    queries:
      - expr: max by (run, stage, split) (refine_accuracy_ratio{SELECTED} unless on (run, stage) refine_reward_model_margin{SELECTED})
        legend: "{{run}} {{stage}} accuracy, {{split}}"
      - expr: max by (run, stage, split) (refine_confidence_ratio{SELECTED})
        legend: "{{run}} {{stage}} confidence, {{split}}"
  - title: Giving up
    description: Answers that make no real attempt.
    unit: percentunit
    queries:
      - expr: max by (run, stage, split) (refine_give_up_ratio{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: Tied groups
    description: Prompts whose completions all got one reward, and so teach nothing.
    unit: percentunit
    queries:
      - expr: max by (run, stage) (refine_tied_groups_ratio{SELECTED})
        legend: "{{run}} {{stage}}"
      - expr: max by (run, stage) (refine_skipped_prompts_ratio{SELECTED})
        legend: "{{run}} {{stage}} skipped before sampling"
  - title: Cut off and unscored
    unit: percentunit
    queries:
      - expr: max by (run, stage) (refine_truncated_ratio{SELECTED, split="train"})
        legend: "{{run}} {{stage}} cut off"
      - expr: max by (run, stage) (refine_unscored_ratio{SELECTED, split="train"})
        legend: "{{run}} {{stage}} unscored"
  - title: Tokens of a completion
    queries:
      - expr: max by (run, stage) (refine_completion_tokens{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Audited accuracy
    description: With the ends of its 95% interval. The latest final audit of each run counts.
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, bound) (last_over_time(refine_audit{SELECTED, stage="audit", metric="accuracy"}[$__range])
          and on (run, pod) topk by (run) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED, stage="audit"}[$__range])))
        legend: "{{run}} {{bound}}"
  - title: Audited form and calibration
    description: A metric that is undefined is absent. The run's report says why, and has the intervals.
    type: stat
    queries:
      - expr: >-
          max by (run, metric) (last_over_time(refine_audit{SELECTED, stage="audit", bound="value", metric=~"format_rate|confidence_rate|auroc|brier|ece"}[$__range])
          and on (run, pod) topk by (run) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED, stage="audit"}[$__range])))
        legend: "{{run}} {{metric}}"
