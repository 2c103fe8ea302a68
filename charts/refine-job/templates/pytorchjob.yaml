{{- if eq .Values.launcher "pytorchjob" -}}
{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) "container" "pytorch" -}}
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {{- include "job.workloadMetadata" $c | nindent 2 }}
spec:
  nprocPerNode: "{{ int $c.plan.ranks }}"
  runPolicy:
    cleanPodPolicy: Running
    {{- if not (kindIs "invalid" .Values.ttlSecondsAfterFinished) }}
    ttlSecondsAfterFinished: {{ int .Values.ttlSecondsAfterFinished }}
    {{- end }}
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # Replaces a pod that ends with 128 or more, and fails the job on any other code.
      restartPolicy: ExitCode
      template: {{- include "job.pod" (set $c "first" true) | nindent 8 }}
    {{- with sub $c.plan.nodes 1 }}
    Worker:
      replicas: {{ . }}
      restartPolicy: ExitCode
      template: {{- include "job.pod" (set $c "first" false) | nindent 8 }}
    {{- end }}
{{- end }}
