{{/*
What is scraped, and with which labels, as a PodMonitor spells it. Only a model server has its
metrics on `http`. The store's come from a second container, so they count only while all is ready.
*/}}
{{- define "platform.relabelings" -}}
{{- $pod := "__meta_kubernetes_pod" -}}
- {action: keep, sourceLabels: [{{ $pod }}_container_port_name, {{ $pod }}_label_refine_server], regex: "metrics;.*|http;.+"}
- {action: keep, sourceLabels: [{{ $pod }}_phase], regex: Running}
- {sourceLabels: [__meta_kubernetes_namespace], targetLabel: namespace}
- {sourceLabels: [{{ $pod }}_name], targetLabel: pod}
- {sourceLabels: [{{ $pod }}_label_refine_platform], targetLabel: platform}
- {sourceLabels: [{{ $pod }}_label_refine_server], targetLabel: server}
- {sourceLabels: [{{ $pod }}_label_app_kubernetes_io_instance], targetLabel: release}
- {sourceLabels: [{{ $pod }}_label_app_kubernetes_io_component], targetLabel: component}
- {sourceLabels: [{{ $pod }}_label_refine_server], regex: .+, targetLabel: component, replacement: model}
- {sourceLabels: [{{ $pod }}_label_refine_workload], regex: .+, targetLabel: component, replacement: job}
- {action: drop, sourceLabels: [component, {{ $pod }}_ready], regex: "minio;false"}
{{- end -}}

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
      {{- include "platform.relabelings" . | replace "sourceLabels" "source_labels" | replace "targetLabel" "target_label" | nindent 6 }}
{{- end -}}

{{/*
Takes Prometheus's values. By default it is four fifths of the volume, in bytes, since Prometheus reads
GB as GiB. An existing claim may be far larger than `size`, so a guess would delete its history.
*/}}
{{- define "platform.retentionSize" -}}
{{- if or .retentionSize .volume.existingClaim -}}
  {{- .retentionSize -}}
{{- else -}}
  {{- $bytes := regexFind "^[0-9.]+" .volume.size | mulf 0.8 -}}
  {{- $power := get (dict "K" 1 "M" 2 "G" 3 "T" 4 "P" 5) (regexFind "[kKMGTP]" .volume.size | upper) -}}
  {{- range until $power }}{{ $bytes = mulf $bytes (hasSuffix "i" $.volume.size | ternary 1024 1000) }}{{ end -}}
  {{- printf "%.0fB" $bytes -}}
{{- end -}}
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
            {{- with include "platform.retentionSize" $own }}
            - --storage.tsdb.retention.size={{ . }}
            {{- end }}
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
