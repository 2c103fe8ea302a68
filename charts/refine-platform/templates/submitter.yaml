{{- $part := list . "submitter" -}}
# For `refine submit`, `status`, `logs`, `cancel` and `data`, and for Helm with HELM_DRIVER=configmap.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "platform.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [get, create, patch, delete]}
  {{- if .Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [get, create, patch, delete]}
  {{- end }}
  - {apiGroups: [""], resources: [services], verbs: [get, list, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update, patch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  {{- with include "platform.storeSecret" . }}
  - {apiGroups: [""], resources: [secrets], verbs: [get], resourceNames: [{{ quote . }}]}
  {{- end }}
{{- with .Values.submitters }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "platform.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "{{ $.Release.Name }}-submitter"}
subjects: {{ toJson . }}
{{- end }}
