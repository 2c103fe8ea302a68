{{- $name := .Release.Name -}}
{{- $parts := dict "stores" (list .Values.store.runs .Values.store.uploads) "models" dict -}}
{{- range $key, $given := .Values.models -}}
  {{- $model := include "platform.model" (list $ $given) | fromJson -}}
  {{- if $model.replicas }}{{ $_ := set $parts.models (printf "http://%s-%s:8000/v1" $name $key) $model.servedName }}{{ end -}}
{{- end -}}
{{- if .Values.prometheus.enabled }}{{ $_ := set $parts "prometheus" (printf "http://%s-prometheus:9090" $name) }}{{ end -}}
{{- if .Values.grafana.enabled }}{{ $_ := set $parts "grafana" (printf "http://%s-grafana:3000" $name) }}{{ end -}}
apiVersion: v1
kind: Pod
metadata: {{- include "platform.metadata" (list . "test") | nindent 2 }}
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  {{- include "platform.pod" (list . "test" dict) | nindent 2 }}
  containers:
    - name: test
      {{- include "platform.container" (list . (include "platform.image" (list . "refine"))) | nindent 6 }}
      command: [python, -m, refine_core.cluster.selftest, {{ include "platform.text" $parts }}]
      {{- include "platform.access" . | nindent 6 }}
        {{- if .Values.grafana.enabled }}
        - name: GRAFANA_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ include "platform.grafanaSecret" . | quote }}, key: password}}
        {{- end }}
      volumeMounts: [{name: tmp, mountPath: /tmp}]
  volumes: [{name: tmp, emptyDir: {}}]
