{{- $own := .Values.monitoring -}}
{{- if $own.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "platform.selector" (list . "monitoring") | fromYaml | mergeOverwrite (deepCopy $own.podMonitor.labels) | toJson }}
spec:
  selector:
    matchLabels:
      refine/platform: {{ quote .Release.Name }}
  podMetricsEndpoints:
    {{- range list "metrics" "http" }}
    - port: {{ . }}
      interval: {{ int $own.scrapeSeconds }}s
      relabelings: {{- include "platform.relabelings" $ | nindent 8 }}
    {{- end }}
{{- end }}
{{- if $own.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ include "platform.selector" (list . "monitoring") | fromYaml | mergeOverwrite (deepCopy $own.prometheusRule.labels) | toJson }}
spec: {{- include "platform.alerts" . | nindent 2 }}
{{- end }}
