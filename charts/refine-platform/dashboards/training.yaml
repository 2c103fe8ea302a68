uid: refine-training
title: "Refine: training"
selector: run
listedBy: refine_stage_running
panels:
  - title: Stage running
    queries:
      - expr: max by (run, stage) (refine_stage_running{SELECTED}) == 1
        legend: "{{run}} {{stage}}"
  - title: Progress
    description: Of the stage's current task, such as its steps or one round of sampling.
    unit: percentunit
    queries:
      - expr: max by (run, stage) (refine_progress_ratio{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Restarts and alerts
    description: How often each run was resumed, and how many alerts are firing.
    type: stat
    queries:
      - expr: sum by (run) (max by (run, stage) (max_over_time(refine_restarts{SELECTED}[$__range])))
        legend: "{{run}} restarts"
      - expr: count by (run, alertname) (ALERTS{SELECTED, alertstate="firing"}) or label_replace(vector(0), "alertname", "alerts", "", "") unless on () ALERTS{SELECTED, alertstate="firing"}
        legend: "{{run}} {{alertname}}"
  - title: Loss
    queries:
      - expr: max by (run, stage, split) (refine_loss{SELECTED})
        legend: "{{run}} {{stage}} {{split}}"
  - title: Gradient norm
    description: Before clipping.
    queries:
      - expr: max by (run, stage) (refine_gradient_norm{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Learning rate
    unit: sci
    queries:
      - expr: max by (run, stage) (refine_learning_rate{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Step
    queries:
      - expr: max by (run, stage) (refine_step{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Entropy
    description: For each token. A fall towards zero means that the model has stopped exploring.
    queries:
      - expr: max by (run, stage) (refine_entropy{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: KL from the reference model
    description: Measured only if GRPO's beta or PPO's kl_coef is above 0.
    queries:
      - expr: max by (run, stage) (refine_kl{SELECTED})
        legend: "{{run}} {{stage}}"
  - title: Tokens per second
    description: Over all ranks.
    queries:
      - expr: sum by (run, kind) (rate(refine_tokens_total{SELECTED}[$__rate_interval]))
        legend: "{{run}} {{kind}}"
  - title: Time in each phase
    description: Of the first rank. `other` is mostly loading.
    unit: percentunit
    queries:
      - expr: sum by (run, phase) (rate(refine_phase_seconds_total{SELECTED}[$__rate_interval]))
        legend: "{{run}} {{phase}}"
  - title: Idle time
    description: The share in which the first rank waits for tools or for a rollout server.
    unit: percentunit
    queries:
      - expr: sum by (run) (rate(refine_idle_seconds_total{SELECTED}[$__rate_interval]))
        legend: "{{run}}"
  - title: Staleness
    description: With `max_staleness`, the steps by which the weights that began a turn lagged.
    queries:
      - expr: max by (run, stage) (refine_staleness_mean_steps{SELECTED})
        legend: "{{run}} {{stage}} mean"
      - expr: max by (run, stage) (refine_staleness_max_steps{SELECTED})
        legend: "{{run}} {{stage}} most"
  - title: Memory of the largest rank
    unit: bytes
    queries:
      - expr: max by (run, kind) (refine_memory_bytes{SELECTED} unless on (run, stage) refine_stage_done == 1)
        legend: "{{run}} {{kind}}"
  - title: Checkpoint age
    description: The work that a crash would lose.
    unit: s
    queries:
      - expr: time() - max by (run, stage) (refine_checkpoint_timestamp_seconds{SELECTED} and on (run, stage) refine_stage_running == 1)
        legend: "{{run}} {{stage}}"
