uid: refine-recipes
title: "Refine: pipelines, preferences and distillation"
selector: run
listedBy: refine_stage_running
panels:
  - row: Pipeline
    title: Stages done
    queries:
      - expr: max by (run, stage) (refine_stage_done{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Accuracy gained
    description: Paired, with the ends of its 95% interval. It needs audit.baselines. The report says which gains are clear.
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, before, after, bound) (last_over_time(refine_audit_gain{SELECTED, stage="audit", metric="accuracy"}[$__range])
          and on (run, pod) topk by (run) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED, stage="audit"}[$__range])))
        legend: "{{run}} {{before}} to {{after}} {{bound}}"
  - title: Problems fixed and broken
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, before, after, metric) (last_over_time(refine_audit_gain{SELECTED, stage="audit", bound="value", metric=~"fixed_rate|broken_rate"}[$__range])
          and on (run, pod) topk by (run) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED, stage="audit"}[$__range])))
        legend: "{{run}} {{before}} to {{after}} {{metric}}"

  - row: DPO
    title: Pairs ranked right
    description: By the implicit reward. `eval` is measured on held-out prompts, and one half is chance.
    unit: percentunit
    queries:
      - expr: max by (run, stage, split) (refine_dpo_accuracy_ratio{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: Implicit rewards
    description: beta times the log-probability that an answer has gained over the reference model's.
    queries:
      - expr: max by (run, stage) (refine_dpo_chosen_reward{SELECTED, split="train"})
        legend: "{{run}} {{stage}} chosen"
      - expr: max by (run, stage) (refine_dpo_rejected_reward{SELECTED, split="train"})
        legend: "{{run}} {{stage}} rejected"
      - expr: max by (run, stage, split) (refine_dpo_margin{SELECTED})
        legend: "{{run}} {{stage}} margin, {{split}}"
  - title: Log-probability of an answer
    description: If the chosen ones fall far too, the model is moving away from both. Raise beta, or add the loss `sft`.
    queries:
      - expr: max by (run, stage, split) (refine_dpo_chosen_logprob{SELECTED})
        legend: "{{run}} {{stage}} chosen, {{split}}"
      - expr: max by (run, stage, split) (refine_dpo_rejected_logprob{SELECTED})
        legend: "{{run}} {{stage}} rejected, {{split}}"

  - row: Reward model
    title: Pairs scored right
    description: Training that rises while `eval` does not is overfitting.
    unit: percentunit
    queries:
      - expr: max by (run, stage, split) (refine_accuracy_ratio{SELECTED} and on (run, stage) refine_reward_model_margin{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: Scores and their margin
    description: A mean that drifts can be held with center_rewards_coefficient.
    queries:
      - expr: max by (run, stage, split) (refine_reward_model_margin{SELECTED})
        legend: "{{run}} {{stage}} margin, {{split}}"
      - expr: max by (run, stage, split) (refine_reward_model_score{SELECTED})
        legend: "{{run}} {{stage}} mean, {{split}}"
  - title: Audited preferences, and liking for length
    description: Beside picking by length alone. A DPO job's audit is here too. The report has the intervals.
    type: stat
    unit: percentunit
    queries:
      - expr: >-
          max by (run, stage, metric) (last_over_time(refine_audit{SELECTED, bound="value", metric=~"preference_accuracy|length_baseline_accuracy|length_bias"}[$__range])
          and on (run, stage, pod) topk by (run, stage) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED}[$__range])))
        legend: "{{run}} {{stage}} {{metric}}"

  - row: Distillation
    title: KL to the teacher
    description: For each token of the student's own answers. With a served teacher it is an estimate, and can dip below 0.
    queries:
      - expr: max by (run, stage, split) (refine_teacher_kl{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: The student's answers that are cut off
    unit: percentunit
    queries:
      - expr: max by (run, stage) (refine_truncated_ratio{SELECTED, split="train"} and on (run, stage) refine_teacher_kl{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Audited closeness to the teacher
    description: The report has the intervals.
    type: stat
    queries:
      - expr: >-
          max by (run, stage, metric) (last_over_time(refine_audit{SELECTED, bound="value", metric=~"teacher_.+"}[$__range])
          and on (run, stage, pod) topk by (run, stage) (1, max_over_time(refine_audit_timestamp_seconds{SELECTED}[$__range])))
        legend: "{{run}} {{stage}} {{metric}}"
