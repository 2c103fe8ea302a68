{{- range $name, $own := .Values.serviceAccounts }}
---
# It has no rights in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "platform.metadata" (list $ $name) | nindent 2 }}
  {{- with $own.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
automountServiceAccountToken: false
{{- with $.Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
