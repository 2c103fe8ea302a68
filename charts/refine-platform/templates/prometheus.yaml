{{- define "platform.prometheusConfig" -}}
global:
  scrape_interval: {{ int .Values.monitoring.scrapeSeconds }}s
  evaluation_interval: 30s
rule_files: [alerts.yaml]
{{- with .Values.prometheus.alertmanagers }}
alerting:
  alertmanagers:
    - static_configs: [{targets: {{ toJson . }}}]
{{- end }}
scrape_configs:
  - job_name: refine
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [{{ quote .Release.Namespace }}]}
        selectors: [{role: pod, label: "refine/platform={{ .Release.Name }}"}]
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics|http}
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_label_refine_server], target_label: server}
{{- end -}}

{{- if .Values.prometheus.enabled -}}
{{- $own := .Values.prometheus -}}
{{- $part := list . "prometheus" -}}
{{- $name := printf "%s-prometheus" .Release.Name | quote -}}
{{- $files := dict "prometheus.yaml" (include "platform.prometheusConfig" .) "alerts.yaml" (include "platform.alerts" .) | toYaml -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "platform.metadata" $part | nindent 2 }}
data: {{- $files | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "platform.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "platform.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "platform.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "platform.metadata" $part | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "platform.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "platform.selector" $part | nindent 8 }}
      annotations:
        refine/config: {{ sha256sum $files | quote }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "platform.pod" (append $part $own) | nindent 6 }}
      containers:
        - name: prometheus
          {{- include "platform.container" (list . $own.image) | nindent 10 }}
          args:
            - --config.file=/etc/refine/prometheus.yaml
            - --storage.tsdb.path=/data
            - --storage.tsdb.retention.time={{ $own.retention }}
          ports: [{name: http, containerPort: 9090}]
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/refine}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: data
          persistentVolumeClaim:
            claimName: {{ $own.volume.existingClaim | default (printf "%s-prometheus" .Release.Name) | quote }}
---
{{ include "platform.service" (append $part 9090) }}
---
{{ include "platform.claim" (append $part $own.volume) }}
{{- end }}
