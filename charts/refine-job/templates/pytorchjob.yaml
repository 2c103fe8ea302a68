{{- if eq .Values.launcher "pytorchjob" -}}
{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) "container" "pytorch" -}}
{{- $workers := sub $c.plan.nodes (ternary 1 0 $c.plan.hasMaster) -}}
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {{- include "job.workloadMetadata" $c | nindent 2 }}
spec:
  nprocPerNode: "{{ int $c.plan.ranks }}"
  runPolicy:
    cleanPodPolicy: Running
    activeDeadlineSeconds: {{ int .Values.deadlineSeconds }}
    {{- if not (kindIs "invalid" .Values.ttlSecondsAfterFinished) }}
    ttlSecondsAfterFinished: {{ int .Values.ttlSecondsAfterFinished }}
    {{- end }}
  {{- if not $c.plan.hasMaster }}
  # Beside a master, the operator would give each worker an init container that the `restricted`
  # standard refuses. The size is fixed: this only makes one worker's success the job's.
  elasticPolicy: {minReplicas: {{ $workers }}, maxReplicas: {{ $workers }}}
  {{- end }}
  # ExitCode replaces a pod that ends with 128 or more, and fails the job on any other code.
  pytorchReplicaSpecs:
    {{- if $c.plan.hasMaster }}
    Master:
      replicas: 1
      restartPolicy: ExitCode
      template: {{- include "job.pod" (set $c "first" true) | nindent 8 }}
    {{- end }}
    {{- with $workers }}
    Worker:
      replicas: {{ . }}
      restartPolicy: ExitCode
      template: {{- include "job.pod" (set $c "first" false) | nindent 8 }}
    {{- end }}
{{- end }}
