{{- $own := .Values.controller -}}
{{- $part := list . "controller" -}}
{{- $name := printf "%s-controller" .Release.Name | quote -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "platform.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "platform.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [list, patch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [list, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, patch]}
  {{- if .Values.networkPolicy.enabled }}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, delete]}
  {{- end }}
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
        refine/platform: {{ quote .Release.Name }}
        # It calls pods by their addresses, which a mesh may refuse.
        sidecar.istio.io/inject: "false"
    spec:
      serviceAccountName: {{ $name }}
      {{- include "platform.pod" (include "platform.placement" (list . $own) | fromJson | append $part) | nindent 6 }}
      containers:
        - name: controller
          {{- include "platform.container" (list . (include "platform.image" (list . "refine"))) | nindent 10 }}
          command: [python, -m, refine_core.cluster.controller, {{ quote .Release.Name }}, "9400"]
          ports: [{name: metrics, containerPort: 9400}]
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 10
          resources: {{ toJson $own.resources }}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
