{{- $name := .Release.Name -}}
{{- $writer := include "platform.storeSecret" . -}}
{{- $reader := include "platform.readSecret" . -}}
{{- $parts := dict "stores" (list .Values.store.runs) "models" dict -}}
{{- if $writer }}{{ $_ := set $parts "stores" (append $parts.stores .Values.store.uploads) }}{{ end -}}
{{- if and $reader (ne $reader $writer) }}{{ $_ := set $parts "reader" .Values.store.runs }}{{ end -}}
{{- range $key, $given := .Values.models -}}
  {{- $model := include "platform.model" (list $ $given) | fromJson -}}
  {{- if $model.replicas }}{{ $_ := set $parts.models (printf "http://%s-%s:8000/v1" $name $key) $model.servedName }}{{ end -}}
{{- end -}}
{{- if .Values.prometheus.enabled }}{{ $_ := set $parts "prometheus" (printf "http://%s-prometheus:9090" $name) }}{{ end -}}
{{- if .Values.grafana.enabled }}{{ $_ := set $parts "grafana" (printf "http://%s-grafana:3000" $name) }}{{ end -}}
{{- $place := include "platform.placement" (list . .Values.controller) | fromJson -}}
apiVersion: v1
kind: Pod
metadata: {{- include "platform.metadata" (list . "test") | nindent 2 }}
  annotations: {helm.sh/hook: test}
spec:
  restartPolicy: Never
  serviceAccountName: "{{ $name }}-job"
  {{- include "platform.pod" (list . "test" (omit $place "priorityClassName")) | nindent 2 }}
  containers:
    - name: test
      {{- include "platform.container" (list . (include "platform.image" (list . "refine"))) | nindent 6 }}
      command: [python, -m, refine_core.cluster.selftest, {{ include "platform.text" $parts }}]
      envFrom:
        - configMapRef: {name: "{{ $name }}-store"}
        {{- with $writer }}
        - secretRef: {name: {{ quote . }}}
        {{- end }}
        {{- if $parts.reader }}
        - {prefix: READER_, secretRef: {name: {{ quote $reader }}}}
        {{- end }}
      env:
        - name: REFINE_API_KEY
          valueFrom: {secretKeyRef: {name: {{ include "platform.apiKeySecret" . | quote }}, key: REFINE_API_KEY}}
        {{- if .Values.grafana.enabled }}
        - name: GRAFANA_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ include "platform.grafanaSecret" . | quote }}, key: password}}
        {{- end }}
      resources: {{ toJson .Values.controller.resources }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: authorities, mountPath: /etc/refine-authorities}
  volumes:
    - {name: tmp, emptyDir: {}}
    - name: authorities
      configMap: {name: "{{ $name }}-authorities", optional: true}
