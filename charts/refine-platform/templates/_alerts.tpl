{{/* A restarted run has new pods, so each rule first merges a run's series. */}}
{{- define "platform.alerts" -}}
{{- $own := .Values.monitoring -}}
{{- $by := "by (namespace, run, stage)" -}}
{{- $running := printf "and max %s (refine_stage_running) == 1" $by -}}
{{- $stage := "The stage {{ $labels.stage }} of {{ $labels.run }}" -}}
{{- $server := "(namespace, server)" -}}
{{- /* Three standard errors of a share at the most, so that little traffic is no drift. */ -}}
{{- $noise := "1.5 / sqrt(server:refine_gateway_decisions:increase1h >= 100)" -}}
groups:
  - name: refine-means
    rules:
      {{- range list "reward" "accuracy_ratio" "give_up_ratio" }}
      - record: run:refine_{{ . }}:mean30m
        expr: avg {{ $by }} (avg_over_time(refine_{{ . }}{split="train"}[30m]))
      {{- end }}
      - record: server:refine_gateway_decisions:increase1h
        expr: sum by {{ $server }} (increase(refine_gateway_decisions_total[1h]))
      - record: server_outcome:refine_gateway_decisions:ratio1h
        expr: |
          sum by (namespace, server, outcome) (increase(refine_gateway_decisions_total[1h]))
          / on {{ $server }} group_left server:refine_gateway_decisions:increase1h
  - name: refine
    rules:
      - alert: RefineRunStalled
        expr: |
          time() - max {{ $by }} (refine_progress_timestamp_seconds) > {{ mul $own.stalledMinutes 60 }}
          {{ $running }}
        labels: {severity: warning}
        annotations:
          summary: "{{ $stage }} has done no work for {{ int $own.stalledMinutes }} minutes."
          description: See `refine logs`. It may be waiting for a model server, the store or a rank.
      - alert: RefineRunFailed
        expr: max {{ $by }} (max_over_time(refine_stage_failed[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $stage }} has failed, and is not restarted."
          description: "`refine status` says why."
      - alert: RefineRunGone
        expr: |
          max by (namespace, run) (max_over_time(refine_stage_running[2h])) == 1
          unless on (namespace, run) max_over_time(refine_stage_running[30m])
          unless on (namespace, run) max_over_time(refine_audit_timestamp_seconds[2h])
          unless on (namespace, run) max_over_time(refine_stage_failed[2h]) > 0
        labels: {severity: warning}
        annotations:
          summary: {{ "The run {{ $labels.run }} has not ended, but has not run for 30 minutes." | quote }}
          description: Unless it was cancelled, `refine status` says what it waits for.
      - alert: RefineLossNotFinite
        expr: max {{ $by }} (max_over_time(refine_nonfinite_loss[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $stage }} ended on a loss that is not a number."
          description: Its checkpoints are intact. Lower the learning rate, and redo the stage.
      - alert: RefineCheckpointStale
        expr: |
          time() - max {{ $by }} (refine_checkpoint_timestamp_seconds) > {{ mul $own.staleCheckpointMinutes 60 }}
          {{ $running }}
        labels: {severity: warning}
        annotations:
          summary: "{{ $stage }} has stored no checkpoint for {{ int $own.staleCheckpointMinutes }} minutes."
          description: A crash would lose that work. Lower checkpoint.every_steps, or check the store.
      - alert: RefineNoLearningSignal
        expr: |
          avg {{ $by }} (avg_over_time(refine_tied_groups_ratio[15m])) > 0.95
          {{ $running }}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $stage }} gives nearly all completions of a prompt the same reward."
          description: Tied groups teach nothing. Check the rewards, or raise grpo.temperature.
      - alert: RefineRewardHacking
        expr: |
          (
            run:refine_reward:mean30m - run:refine_reward:mean30m offset 1h
            > 0.02 * abs(run:refine_reward:mean30m offset 1h)
          )
          and (
            run:refine_accuracy_ratio:mean30m - run:refine_accuracy_ratio:mean30m offset 1h < -0.05
            or run:refine_give_up_ratio:mean30m - run:refine_give_up_ratio:mean30m offset 1h > 0.05
          )
          {{ $running }}
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $stage }} earns more reward, while accuracy falls or giving up grows."
          description: The model may have found a way round the reward. Read the stage's samples.jsonl.
      - alert: RefineUnfamiliarTraffic
        expr: |
          max by {{ $server }} (server_outcome:refine_gateway_decisions:ratio1h{outcome="unfamiliar_question"})
          - max by {{ $server }} (refine_gateway_unfamiliar_bound_ratio)
          > 0.05 + {{ $noise }}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: {{ "The gateway {{ $labels.server }} gets more unfamiliar questions than its audit did." | quote }}
          description: It declines those, but others may have changed too. Audit the model on today's questions.
      - alert: RefineAnsweredShareDrift
        expr: |
          abs(
            max by {{ $server }} (server_outcome:refine_gateway_decisions:ratio1h{outcome="answered"})
            - max by {{ $server }} (refine_gateway_audited_ratio{outcome="answered"})
          )
          > 0.1 + {{ $noise }}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: {{ "The gateway {{ $labels.server }} answers another share of its questions than its audit did." | quote }}
          description: The guarantee is for the audited mix of questions. Audit the model on today's.
{{- end -}}
