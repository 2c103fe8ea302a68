{{- if .Values.grafana.enabled -}}
{{- $own := .Values.grafana -}}
{{- $part := list . "grafana" -}}
{{- $url := $own.prometheusUrl | default (printf "http://%s-prometheus:9090" .Release.Name) -}}
{{- if not (or $own.prometheusUrl .Values.prometheus.enabled) -}}
  {{- fail "Grafana has no Prometheus. Set grafana.prometheusUrl, or grafana.enabled=false." -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "platform.metadata" $part | nindent 2 }}
data:
  datasources.yaml: |
    apiVersion: 1
    datasources:
      - name: Prometheus
        uid: prometheus
        type: prometheus
        access: proxy
        url: {{ toJson $url }}
        isDefault: true
        jsonData: {timeInterval: {{ int .Values.monitoring.scrapeSeconds }}s}
  dashboards.yaml: |
    apiVersion: 1
    providers:
      - name: refine
        type: file
        options: {path: /etc/refine/dashboards}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "platform.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "platform.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- include "platform.selector" $part | nindent 8 }}
      annotations:
        refine/config: {{ list $url .Values.monitoring.scrapeSeconds | toJson | sha256sum | quote }}
    spec:
      {{- include "platform.pod" (append $part $own) | nindent 6 }}
      containers:
        - name: grafana
          {{- include "platform.container" (list . $own.image) | nindent 10 }}
          env:
            - name: GF_SECURITY_ADMIN_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "platform.grafanaSecret" . | quote }}, key: password}}
            - {name: GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH, value: /etc/refine/dashboards/refine-training.json}
            - {name: GF_ANALYTICS_REPORTING_ENABLED, value: "false"}
            - {name: GF_ANALYTICS_CHECK_FOR_UPDATES, value: "false"}
            - {name: GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES, value: "false"}
            - {name: GF_PLUGINS_PREINSTALL_DISABLED, value: "true"}
          ports: [{name: http, containerPort: 3000}]
          readinessProbe:
            httpGet: {path: /api/health, port: http}
            periodSeconds: 5
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/grafana/provisioning/datasources/refine.yaml, subPath: datasources.yaml}
            - {name: config, mountPath: /etc/grafana/provisioning/dashboards/refine.yaml, subPath: dashboards.yaml}
            - {name: dashboards, mountPath: /etc/refine/dashboards}
            - {name: data, mountPath: /var/lib/grafana}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: "{{ .Release.Name }}-grafana"}
        - name: dashboards
          configMap: {name: "{{ .Release.Name }}-dashboards"}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
{{ include "platform.service" (append $part 3000) }}
{{- end }}
