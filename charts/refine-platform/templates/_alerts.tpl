{{/* HERE is in every selector, since one Prometheus may serve many platforms. */}}
{{- define "platform.alerts" -}}
{{- include "platform.rules" . | replace "HERE" (printf "namespace=%q, platform=%q" .Release.Namespace .Release.Name) -}}
{{- end -}}

{{/*
A restarted run has new pods, so each rule first merges a run's series. Only the controller knows
whether a job still exists, so every alert on a job depends on its series.
*/}}
{{- define "platform.rules" -}}
{{- $own := .Values.monitoring -}}
{{- $labels := printf "namespace: %q, platform: %q" .Release.Namespace .Release.Name -}}
{{- $job := "(namespace, platform, run)" -}}
{{- $by := "by (namespace, platform, run, stage)" -}}
{{- $server := "(namespace, platform, server)" -}}
{{- $controller := `up{HERE, component="controller"}` -}}
{{- $since := "run:refine_job_pods:held_since{HERE}" -}}
{{- $active := "run:refine_job_pods:active{HERE}" -}}
{{- $failed := "run:refine_job_state:recently_failed{HERE}" -}}
{{- $exitCode := "run:refine_job_exit_code:last{HERE}" -}}
{{- $running := printf "and max %s (refine_stage_running{HERE}) == 1 and on %s %s" $by $job $active -}}
{{- $stalled := mul $own.stalledMinutes 60 -}}
{{- $idle := mul $own.idleGpuMinutes 60 -}}
{{- $run := "The job {{ $labels.run }}" -}}
{{- $stage := "The stage {{ $labels.stage }} of {{ $labels.run }}" -}}
{{- $decisions := "server:refine_gateway_decisions:increase1h{HERE}" -}}
{{- /* Three standard errors of a share at the most, so that little traffic is no drift. */ -}}
{{- $noise := printf "1.5 / sqrt(%s >= 100)" $decisions -}}
groups:
  - name: refine-means
    rules:
      {{- range list "reward" "accuracy_ratio" "give_up_ratio" }}
      - record: run:refine_{{ . }}:mean30m
        expr: avg {{ $by }} (avg_over_time(refine_{{ . }}{HERE, split="train"}[30m]))
      {{- end }}
      - record: server:refine_gateway_decisions:increase1h
        expr: sum by {{ $server }} (increase(refine_gateway_decisions_total{HERE}[1h]))
      - record: server_outcome:refine_gateway_decisions:ratio1h
        expr: |
          sum by (namespace, platform, server, outcome) (increase(refine_gateway_decisions_total{HERE}[1h]))
          / on {{ $server }} group_left {{ $decisions }}
  - name: refine
    rules:
      {{- /* These outlast five minutes without the controller, so that its restart ends no alert. */}}
      {{- range list "state" "pods" "gpus" "vain_starts" "exit_code" "submit_timestamp_seconds" "end_timestamp_seconds" }}
      - record: run:refine_job_{{ . }}:last
        expr: |
          max by (namespace, platform, run, state) (refine_job_{{ . }}{HERE})
          or run:refine_job_{{ . }}:last{HERE}
            unless on () {{ $controller }} == 1
            unless on () absent(max_over_time({{ $controller }}[5m]) == 1)
      {{- end }}
      {{- /* The pods of each job that has not ended and does not wait without any, as in a queue. */}}
      - record: run:refine_job_pods:active
        expr: |
          run:refine_job_pods:last{HERE}
          unless on {{ $job }} run:refine_job_state:last{HERE, state=~"Succeeded|Failed"} == 1
          unless on {{ $job }} (
            run:refine_job_pods:last{HERE} == 0
            and on {{ $job }} run:refine_job_state:last{HERE, state="Waiting"} == 1
          )
      {{- /* It keeps its value across restarts, until the job ends, goes, or has no pod for ten minutes. */}}
      - record: run:refine_job_pods:held_since
        expr: |
          (
            {{ $since }} and max_over_time(run:refine_job_pods:last{HERE}[10m]) > 0
              unless run:refine_job_submit_timestamp_seconds:last{HERE} > {{ $since }}
            or ({{ $active }} > 0) * 0 + time()
          )
          and run:refine_job_pods:last{HERE}
          unless on {{ $job }} run:refine_job_state:last{HERE, state=~"Succeeded|Failed"} == 1
      - record: run:refine_job_state:recently_failed
        expr: |
          max by {{ $job }} (run:refine_job_state:last{HERE, state="Failed"}) == 1
          unless time() - run:refine_job_end_timestamp_seconds:last{HERE} > 3600
      {{- /* The pod is gone after one scrape of it, so this is kept for as long as its job counts as failed. */}}
      - record: run:refine_nonfinite_loss:failed
        expr: |
          (
            max {{ $by }} (max_over_time(refine_nonfinite_loss{HERE}[5m])) > 0
            or run:refine_nonfinite_loss:failed{HERE}
          )
          and on {{ $job }} {{ $failed }}
      - record: run:refine_gpu_utilization_ratio:mean5m
        expr: |
          sum by {{ $job }} (avg_over_time(refine_gpu_utilization_ratio{HERE}[5m]))
          / (max_over_time(run:refine_job_gpus:last{HERE}[5m]) > 0)
      - record: server:http_requests:sum
        expr: sum by {{ $server }} (http_requests_total{HERE})
      - record: platform:refine_store_free:ratio
        expr: min by (namespace, platform) (refine_store_free_bytes{HERE} / refine_store_size_bytes{HERE})

      - alert: RefineRunStalled
        expr: |
          time() - {{ $since }} > {{ $stalled }}
          and {{ $active }}
          unless on {{ $job }} time() - max_over_time(refine_progress_timestamp_seconds{HERE}[{{ $stalled }}s]) <= {{ $stalled }}
        labels: {severity: warning}
        annotations:
          summary: "{{ $run }} holds pods, but has done no work for {{ int $own.stalledMinutes }} minutes."
          description: See `refine status` and `refine logs`. It may be waiting for an image, a model server, the store or a rank.
      - alert: RefineRestartLoop
        expr: run:refine_job_vain_starts:last{HERE} >= 3 and {{ $active }}
        labels: {severity: warning}
        annotations:
          summary: "{{ $run }} was restarted {{ "{{ $value }}" }} times in a row, and has stored nothing new."
          description: "`refine status` says why. It fails once it has used up its maxRestarts."
      - alert: RefineRunGone
        expr: {{ $active }} == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $run }} has not ended and is in no queue, but has had no pod for 30 minutes."
          description: "`refine status` says what it waits for."
      - alert: RefineRunFailed
        expr: {{ $failed }} unless {{ $exitCode }} == 3
        {{- /* The controller may see the job's end before the pod's exit code. */}}
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $run }} has failed, and is not restarted."
          description: "`refine status` says why."
      - alert: RefineGateFailed
        expr: {{ $failed }} and {{ $exitCode }} == 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $run }} has ended on a model that failed a gate."
          description: The model and its report are stored. `refine status` names the gate.
      - alert: RefineIdleGpus
        expr: |
          time() - {{ $since }} > {{ $idle }}
          and {{ $active }}
          and max_over_time(run:refine_job_gpus:last{HERE}[10m]) > 0
          unless max_over_time(run:refine_gpu_utilization_ratio:mean5m{HERE}[{{ $idle }}s]) >= 0.05
        labels: {severity: warning}
        annotations:
          summary: "{{ $run }} holds GPUs that have done next to nothing for {{ int $own.idleGpuMinutes }} minutes."
          description: See `refine logs`. Run a stage that only calls a model server as a job without GPUs.
      - alert: RefineLossNotFinite
        expr: run:refine_nonfinite_loss:failed{HERE}
        labels: {severity: critical}
        annotations:
          summary: "{{ $stage }} ended on a loss that is not a number."
          description: Its checkpoints are intact. Lower the learning rate, and redo the stage.
      - alert: RefineCheckpointStale
        expr: |
          time() - max {{ $by }} (refine_checkpoint_timestamp_seconds{HERE}) > {{ mul $own.staleCheckpointMinutes 60 }}
          {{ $running }}
        labels: {severity: warning}
        annotations:
          summary: "{{ $stage }} has stored no checkpoint for {{ int $own.staleCheckpointMinutes }} minutes."
          description: A crash would lose that work. Lower checkpoint.every_steps, or check the store.
      - alert: RefineNoLearningSignal
        expr: |
          avg {{ $by }} (avg_over_time(refine_tied_groups_ratio{HERE}[15m])) > 0.95
          {{ $running }}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $stage }} gives nearly all completions of a prompt the same reward."
          description: Tied groups teach nothing. Check the rewards, or raise the stage's temperature.
      - alert: RefineRewardHacking
        expr: |
          (
            run:refine_reward:mean30m{HERE} - run:refine_reward:mean30m{HERE} offset 1h
            > 0.02 * abs(run:refine_reward:mean30m{HERE} offset 1h)
          )
          and (
            run:refine_accuracy_ratio:mean30m{HERE} - run:refine_accuracy_ratio:mean30m{HERE} offset 1h < -0.05
            or run:refine_give_up_ratio:mean30m{HERE} - run:refine_give_up_ratio:mean30m{HERE} offset 1h > 0.05
          )
          {{ $running }}
          and on {{ $job }} time() - {{ $since }} > 5400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $stage }} earns more reward, while accuracy falls or giving up grows."
          description: The model may have found a way round the reward. Read the stage's samples.jsonl.
      - alert: RefineUnfamiliarTraffic
        expr: |
          max by {{ $server }} (server_outcome:refine_gateway_decisions:ratio1h{HERE, outcome="unfamiliar_question"})
          - max by {{ $server }} (refine_gateway_unfamiliar_bound_ratio{HERE})
          > 0.05 + {{ $noise }}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: {{ "The gateway {{ $labels.server }} gets more unfamiliar questions than its audit did." | quote }}
          description: It declines those, but others may have changed too. Audit the model on today's questions.
      - alert: RefineAnsweredShareDrift
        expr: |
          abs(
            max by {{ $server }} (server_outcome:refine_gateway_decisions:ratio1h{HERE, outcome="answered"})
            - max by {{ $server }} (refine_gateway_audited_ratio{HERE, outcome="answered"})
          )
          > 0.1 + {{ $noise }}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: {{ "The gateway {{ $labels.server }} answers another share of its questions than its audit did." | quote }}
          description: The guarantee is for the audited mix of questions. Audit the model on today's.

      - alert: RefineStoreFilling
        expr: |
          platform:refine_store_free:ratio{HERE} < 0.15
          or platform:refine_store_free:ratio{HERE} < 0.4
            and predict_linear(platform:refine_store_free:ratio{HERE}[6h], 86400) < 0
            and platform:refine_store_free:ratio{HERE} offset 3h
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: {{ "The store is filling up: {{ $value | humanizePercentage }} of its volume is free." | quote }}
          description: A full store fails every job. Delete old runs, or enlarge its claim.
      {{- range $component, $name := dict "controller" "controller" "minio" "store" }}
      {{- if or $.Values.minio.enabled (ne $component "minio") }}
      - alert: RefineTargetDown
        expr: absent(up{HERE, component="{{ $component }}"} == 1)
        for: 5m
        labels: { {{- $labels }}, component: {{ $component }}, severity: critical}
        annotations:
          summary: The {{ $name }} has not answered for 5 minutes.
          description: See `kubectl describe pod -l app.kubernetes.io/component={{ $component }}`.
      {{- end }}
      {{- end }}
      - alert: RefineTargetDown
        expr: |
          max by (namespace, platform, component, run, pod) (
            label_replace(up{HERE, component="job"}, "run", "$1", "release", "(.*)")
          ) == 0
          and on {{ $job }} {{ $active }}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: {{ "The pod {{ $labels.pod }} of {{ $labels.run }} has not answered for 10 minutes." | quote }}
          description: See `refine logs`. If the job is well, check that the network lets Prometheus in.
      - alert: RefineTargetFlapping
        expr: |
          max by (namespace, platform, component, server, pod) (
            resets(up{HERE, component!="job"}[1h]) >= 3 and up{HERE}
          )
        labels: {severity: warning}
        annotations:
          summary: {{ "The pod {{ $labels.pod }} has stopped answering {{ $value }} times within an hour." | quote }}
          description: See `kubectl logs --previous`. It may be running out of memory.
      {{- range $name, $given := .Values.models }}
      {{- $model := include "platform.model" (list $ $given) | fromJson }}
      {{- $only := printf "{HERE, server=%q}" $name }}
      {{- if int $model.replicas }}
      {{- /* Each pod has its own time to load. One that is missing may be in the server's queue. */}}
      - alert: RefineTargetDown
        expr: |
          max by (pod) (up{{ $only }}) == 0
          {{- if not $model.queue }}
            and on () up{{ $only }} == 1
          or absent(up{{ $only }} == 1)
          or count(up{{ $only }}) < {{ int $model.replicas }}
          {{- end }}
        for: {{ add (int $model.startupSeconds) 300 }}s
        labels: { {{- $labels }}, component: model, server: {{ quote $name }}, severity: critical}
        annotations:
          summary: A replica of the server {{ $name }} does not answer, and its time to load is over.
          description: See `kubectl describe pod -l refine/server={{ $name }}`.
      {{- if int $model.gpus }}
      - alert: RefineIdleServer
        expr: |
          max by {{ $server }} (max_over_time(up{{ $only }}[2m])) == 1
          and on {{ $server }} up{{ $only }}
          unless server:http_requests:sum{{ $only }} > (server:http_requests:sum{{ $only }} offset 2m or server:http_requests:sum{{ $only }} * 0)
        for: {{ $idle }}s
        labels: {severity: info}
        annotations:
          summary: The server {{ $name }} holds GPUs, but has had no request for {{ int $own.idleGpuMinutes }} minutes.
          description: Set models.{{ $name }}.replicas to 0 to free them.
      {{- end }}
      {{- end }}
      {{- end }}
{{- end -}}
