{{/* What the issuer is told, as JSON. It holds names of Secrets, and none of their values. */}}
{{- define "issuer.settings" -}}
{{- $v := .Values -}}
{{- $seed := printf "%s-seed" .Release.Name -}}
{{- $pair := list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" -}}
{{- $generated := dict $seed (list "seed") -}}
{{- if not $v.apiKeySecret }}{{ $_ := set $generated (include "platform.apiKeySecret" .) (list "REFINE_API_KEY") }}{{ end -}}
{{- if and $v.grafana.enabled (not $v.grafana.secret) }}{{ $_ := set $generated (include "platform.grafanaSecret" .) (list "password") }}{{ end -}}
{{- if and $v.minio.enabled (not $v.store.secret) }}{{ $_ := set $generated (include "platform.storeSecret" .) $pair }}{{ end -}}
{{- if and $v.minio.enabled (not $v.store.readSecret) }}{{ $_ := set $generated (include "platform.readSecret" .) $pair }}{{ end -}}
{{- dict "platform" .Release.Name "has_store" $v.minio.enabled "generated" $generated "seed" $seed
  "runs" (trimSuffix "/" $v.store.runs) "uploads" (trimSuffix "/" $v.store.uploads)
  "api_key" (include "platform.apiKeySecret" .) "hub_token" $v.hubTokenSecret
  "store" (include "platform.sharedSecret" (list . "job"))
  "store_reader" (ternary (include "platform.readSecret" .) "" $v.minio.enabled) | toJson -}}
{{- end -}}

{{/* It ends within the list of mounts. */}}
{{- define "issuer.container" -}}
name: issuer
{{ include "platform.container" (list . (include "platform.image" (list . "refine"))) }}
command: [python, -m, refine_core.cluster.keys, {{ include "issuer.settings" . | include "platform.text" }}]
ports: [{name: metrics, containerPort: 9400}]
readinessProbe:
  tcpSocket: {port: metrics}
  periodSeconds: 2
  timeoutSeconds: 10
resources: {{ toJson .Values.issuer.resources }}
volumeMounts:
  - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end -}}

{{/* Kubernetes' own mount would give the token to the store's container too. */}}
{{- define "issuer.token" -}}
name: token
projected:
  sources:
    - serviceAccountToken: {path: token}
    - configMap: {name: kube-root-ca.crt}
    - downwardAPI:
        items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end -}}
