{{/* Takes the root context and a list of parts. Gives a peer with their pods, as JSON. */}}
{{- define "platform.peer" -}}
{{- $labels := dict "app.kubernetes.io/name" "refine-platform" "app.kubernetes.io/instance" (first .).Release.Name -}}
{{- $parts := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (last .) -}}
{{- dict "podSelector" (dict "matchLabels" $labels "matchExpressions" (list $parts)) | toJson -}}
{{- end -}}

{{/* Takes the root context, a name, a peer with the pods to guard, their port, and who may call it. */}}
{{- define "platform.policy" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "platform.metadata" . | nindent 2 }}
spec:
  podSelector: {{ toJson (index . 2).podSelector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ index . 3 }}}]
      from:
        {{- range last . }}
        - {{ toJson . }}
        {{- end }}
{{- end -}}

{{- if .Values.networkPolicy.enabled -}}
{{- $v := .Values -}}
{{- $own := $v.networkPolicy -}}
{{- $shares := or $v.monitoring.prometheusRule.enabled $v.monitoring.dashboards.enabled -}}
{{- $hasBoth := and $v.prometheus.enabled $v.grafana.enabled -}}
{{- if and (not $own.monitors) (or $v.monitoring.podMonitor.enabled $v.grafana.prometheusUrl (and $shares (not $hasBoth))) -}}
  {{- fail "The network policies would keep your own Prometheus or Grafana out. Set networkPolicy.monitors to where it runs, such as [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]." -}}
{{- end -}}
{{- $of := dict -}}
{{- range list "minio" "prometheus" "grafana" "controller" "test" -}}
  {{- $_ := set $of . (include "platform.peer" (list $ (list .)) | fromJson) -}}
{{- end -}}
{{- $all := dict "app.kubernetes.io/name" "refine-platform" "app.kubernetes.io/instance" .Release.Name -}}
{{- $isServer := dict "key" "refine/server" "operator" "Exists" -}}
{{- $servers := dict "podSelector" (dict "matchLabels" $all "matchExpressions" (list $isServer)) -}}
{{- $ofJobs := dict "app.kubernetes.io/name" "refine-job" "refine/platform" .Release.Name -}}
{{- $jobs := dict "podSelector" (dict "matchLabels" $ofJobs) -}}
{{- $scrapers := prepend $own.monitors $of.prometheus -}}
# Policies add up. This one closes every port of the platform's pods, and each other opens one.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "platform.metadata" (list . "closed") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $all }}}
  policyTypes: [Ingress]

{{- /* It closes a job's pods from their creation. Without a policy of its own, a job would be cut apart. */}}
{{- $isolated := dict "podSelector" (dict "matchLabels" (merge (dict "refine/isolated" "true") $ofJobs)) }}
{{- include "platform.policy" (list . "jobs" $isolated 9400 (prepend $scrapers $of.controller)) }}

{{- $exporters := include "platform.peer" (list . (list "controller" "minio")) | fromJson }}
{{- include "platform.policy" (list . "metrics" $exporters 9400 $scrapers) }}

{{- /* A server's metrics are on the port of its API. */}}
{{- include "platform.policy" (list . "models" $servers 8000 (concat (list $jobs $of.test) $scrapers $own.modelClients)) }}

{{- if $v.minio.enabled }}
{{- include "platform.policy" (list . "minio" $of.minio 9000 (concat (list $jobs $servers $of.test) $own.storeClients)) }}
{{- end }}

{{- if $v.prometheus.enabled }}
{{- include "platform.policy" (list . "prometheus" $of.prometheus 9090 (concat (list $of.grafana $of.test) $own.monitors)) }}
{{- end }}

{{- if $v.grafana.enabled }}
{{- include "platform.policy" (list . "grafana" $of.grafana 3000 (prepend $own.grafanaClients $of.test)) }}
{{- if not $v.grafana.prometheusUrl }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "platform.metadata" (list . "grafana-egress") | nindent 2 }}
spec:
  podSelector: {{ toJson $of.grafana.podSelector }}
  policyTypes: [Egress]
  egress:
    # Any pod, since a mesh's sidecar needs its control plane. Their own policies still hold.
    - to: [{namespaceSelector: {}}]
    # Any address, since DNS may run on the node.
    - ports: [{port: 53, protocol: UDP}, {port: 53}]
{{- end }}
{{- end }}
{{- end }}
