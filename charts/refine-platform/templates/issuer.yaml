{{- $part := list . "issuer" -}}
{{- $name := printf "%s-issuer" .Release.Name | quote -}}
{{- $settings := include "issuer.settings" . | fromJson -}}
{{- $sources := pick $settings "api_key" "hub_token" "store" "store_reader" | values -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "platform.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "platform.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # Not `patch`, whose answer would show any Secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create, update]}
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
    resourceNames: {{ keys $settings.generated | concat $sources | compact | uniq | sortAlpha | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "platform.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
{{- if not .Values.minio.enabled }}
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
    spec:
      serviceAccountName: {{ $name }}
      {{- include "platform.pod" (append $part .Values.issuer) | nindent 6 }}
      containers:
        - {{- include "issuer.container" . | nindent 10 }}
      volumes:
        - {{- include "issuer.token" . | nindent 10 }}
{{- end }}
