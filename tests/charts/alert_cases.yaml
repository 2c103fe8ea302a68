# For `promtool test rules`. In each case the run `bad` must fire, and the others must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'refine_stage_running{run="bad", stage="sft"}', values: 1x200}
      - {series: 'refine_progress_timestamp_seconds{run="bad", stage="sft"}', values: 0+60x10 600x190}
      - {series: 'refine_checkpoint_timestamp_seconds{run="bad", stage="sft"}', values: 0x200}
      - {series: 'refine_stage_running{run="busy", stage="sft"}', values: 1x200}
      - {series: 'refine_progress_timestamp_seconds{run="busy", stage="sft"}', values: 0+60x200}
      - {series: 'refine_checkpoint_timestamp_seconds{run="busy", stage="sft"}', values: 0x60 3600x140}
      - {series: 'refine_stage_running{run="ended", stage="sft"}', values: 1x5 0x195}
      - {series: 'refine_progress_timestamp_seconds{run="ended", stage="sft"}', values: 0x200}
      - {series: 'refine_checkpoint_timestamp_seconds{run="ended", stage="sft"}', values: 0x200}
    alert_rule_test:
      - {alertname: RefineRunStalled, eval_time: 39m, exp_alerts: []}
      - alertname: RefineRunStalled
        eval_time: 42m
        exp_alerts:
          - exp_labels: {run: bad, stage: sft, severity: warning}
            exp_annotations:
              summary: The stage sft of bad has done no work for 30 minutes.
              description: See `refine logs`. It may be waiting for a model server, the store or a rank.
    promql_expr_test:
      - {expr: 'ALERTS{alertname="RefineCheckpointStale"}', eval_time: 119m, exp_samples: []}
      - expr: count by (run) (ALERTS{alertname="RefineCheckpointStale", alertstate="firing"})
        eval_time: 125m
        exp_samples: &bad [{labels: '{run="bad"}', value: 1}]

  # One scrape is all that a failing job leaves.
  - interval: 1m
    input_series:
      - {series: 'refine_nonfinite_loss{run="bad", stage="sft"}', values: 0x5 1 stale}
      - {series: 'refine_nonfinite_loss{run="fine", stage="sft"}', values: 0x100}
    promql_expr_test:
      - expr: &nonfinite count by (run) (ALERTS{alertname="RefineLossNotFinite", alertstate="firing"})
        eval_time: 30m
        exp_samples: *bad
      - {expr: *nonfinite, eval_time: 80m, exp_samples: []}

  - interval: 1m
    input_series:
      - {series: 'refine_stage_running{run="bad", stage="grpo"}', values: 1x100}
      - {series: 'refine_tied_groups_ratio{run="bad", stage="grpo"}', values: 1x100}
      - {series: 'refine_stage_running{run="recovers", stage="grpo"}', values: 1x100}
      - {series: 'refine_tied_groups_ratio{run="recovers", stage="grpo"}', values: 1x20 0.5x80}
    promql_expr_test:
      - expr: &tied count by (run) (ALERTS{alertname="RefineNoLearningSignal", alertstate="firing"})
        eval_time: 25m
        exp_samples: []
      - {expr: *tied, eval_time: 35m, exp_samples: *bad}

  # `bad` is restarted on the way, and so changes its pod.
  - interval: 1m
    input_series:
      - {series: 'refine_stage_running{run="bad", stage="grpo"}', values: 1x150}
      - {series: 'refine_reward{run="bad", stage="grpo", split="train", pod="a"}', values: 0.3+0.002x60 stale}
      - {series: 'refine_reward{run="bad", stage="grpo", split="train", pod="b"}', values: _x62 0.42+0.002x88}
      - {series: 'refine_accuracy_ratio{run="bad", stage="grpo", split="train"}', values: 0.6-0.002x150}
      - {series: 'refine_stage_running{run="quits", stage="grpo"}', values: 1x150}
      - {series: 'refine_reward{run="quits", stage="grpo", split="train"}', values: -0.6+0.002x150}
      - {series: 'refine_accuracy_ratio{run="quits", stage="grpo", split="train"}', values: 0.1x150}
      - {series: 'refine_give_up_ratio{run="quits", stage="grpo", split="train"}', values: 0+0.002x150}
      - {series: 'refine_stage_running{run="learns", stage="grpo"}', values: 1x150}
      - {series: 'refine_reward{run="learns", stage="grpo", split="train"}', values: 0.3+0.002x150}
      - {series: 'refine_accuracy_ratio{run="learns", stage="grpo", split="train"}', values: 0.3+0.002x150}
      - {series: 'refine_stage_running{run="worsens", stage="grpo"}', values: 1x150}
      - {series: 'refine_reward{run="worsens", stage="grpo", split="train"}', values: 0.6-0.002x150}
      - {series: 'refine_accuracy_ratio{run="worsens", stage="grpo", split="train"}', values: 0.6-0.002x150}
    promql_expr_test:
      - expr: count by (run) (ALERTS{alertname="RefineRewardHacking", alertstate="firing"})
        eval_time: 120m
        exp_samples: [{labels: '{run="bad"}', value: 1}, {labels: '{run="quits"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'refine_stage_running{run="bad", stage="sft"}', values: 1x10 stale}
      - {series: 'refine_stage_running{run="goes-on", stage="sft"}', values: 1x10 stale _x10 1x60}
      - {series: 'refine_stage_running{run="done", stage="audit"}', values: 1x9 0 stale}
      - {series: 'refine_audit_timestamp_seconds{run="done", stage="audit"}', values: _x10 600 stale}
      - {series: 'refine_stage_running{run="failed", stage="sft"}', values: 1x9 0 stale}
      - {series: 'refine_stage_failed{run="failed", stage="sft"}', values: 0x9 1 stale}
    promql_expr_test:
      - expr: &gone count by (run) (ALERTS{alertname="RefineRunGone", alertstate="firing"})
        eval_time: 35m
        exp_samples: []
      - {expr: *gone, eval_time: 45m, exp_samples: *bad}
      - expr: count by (run) (ALERTS{alertname="RefineRunFailed", alertstate="firing"})
        eval_time: 45m
        exp_samples: [{labels: '{run="failed"}', value: 1}]

  # The audit answered half, and found up to 5% unfamiliar. `bad` restarts, and `few` has 1 a minute.
  - interval: 1m
    input_series:
      - {series: 'refine_gateway_decisions_total{server="bad", pod="a", outcome="answered"}', values: 0+5x50 0+5x49}
      - {series: 'refine_gateway_decisions_total{server="bad", pod="b", outcome="low_confidence"}', values: 0+2x100}
      - {series: 'refine_gateway_decisions_total{server="bad", pod="b", outcome="unfamiliar_question"}', values: 0+3x100}
      - {series: 'refine_gateway_decisions_total{server="harder", outcome="answered"}', values: 0+2x100}
      - {series: 'refine_gateway_decisions_total{server="harder", outcome="low_confidence"}', values: 0+8x100}
      - {series: 'refine_gateway_decisions_total{server="easier", outcome="answered"}', values: 0+8x100}
      - {series: 'refine_gateway_decisions_total{server="easier", outcome="low_confidence"}', values: 0+2x100}
      - {series: 'refine_gateway_decisions_total{server="fine", outcome="answered"}', values: 0+4x100}
      - {series: 'refine_gateway_decisions_total{server="fine", outcome="low_confidence"}', values: 0+5x100}
      - {series: 'refine_gateway_decisions_total{server="fine", outcome="unfamiliar_question"}', values: 0+1x100}
      - {series: 'refine_gateway_decisions_total{server="few", outcome="answered"}', values: 0x100}
      - {series: 'refine_gateway_decisions_total{server="few", outcome="unfamiliar_question"}', values: 0+1x100}
      - {series: 'refine_gateway_decisions_total{server="idle", outcome="answered"}', values: 0x100}
      - {series: 'refine_gateway_decisions_total{server="idle", outcome="unfamiliar_question"}', values: 0x100}
      - {series: 'refine_gateway_audited_ratio{server="bad", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_audited_ratio{server="harder", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_audited_ratio{server="easier", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_audited_ratio{server="fine", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_audited_ratio{server="few", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_audited_ratio{server="idle", outcome="answered"}', values: 0.5x100}
      - {series: 'refine_gateway_unfamiliar_bound_ratio{server="bad"}', values: 0.05x100}
      - {series: 'refine_gateway_unfamiliar_bound_ratio{server="fine"}', values: 0.05x100}
      - {series: 'refine_gateway_unfamiliar_bound_ratio{server="few"}', values: 0.05x100}
      - {series: 'refine_gateway_unfamiliar_bound_ratio{server="idle"}', values: 0.05x100}
    alert_rule_test:
      - {alertname: RefineUnfamiliarTraffic, eval_time: 15m, exp_alerts: []}
      - alertname: RefineUnfamiliarTraffic
        eval_time: 90m
        exp_alerts:
          - exp_labels: {server: bad, severity: warning}
            exp_annotations:
              summary: The gateway bad gets more unfamiliar questions than its audit did.
              description: It declines those, but others may have changed too. Audit the model on today's questions.
    promql_expr_test:
      - expr: count by (server) (ALERTS{alertname="RefineAnsweredShareDrift", alertstate="firing"})
        eval_time: 90m
        exp_samples: [{labels: '{server="harder"}', value: 1}, {labels: '{server="easier"}', value: 1}]
