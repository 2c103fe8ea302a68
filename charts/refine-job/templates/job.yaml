{{- if eq .Values.launcher "job" -}}
{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) "container" "pytorch" "first" true -}}
apiVersion: v1
kind: Service
metadata: {{- include "job.metadata" $c | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    refine/workload: {{ quote $c.plan.name }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "job.workloadMetadata" $c | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.ttlSecondsAfterFinished) }}
  ttlSecondsAfterFinished: {{ int .Values.ttlSecondsAfterFinished }}
  {{- end }}
  {{- include "job.indexed" $c | nindent 2 }}
{{- end }}
