{{- if .Values.networkPolicy.enabled -}}
{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) -}}
{{- $pods := dict "matchLabels" (dict "refine/workload" $c.plan.name) | toJson -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "job.metadata" $c | nindent 2 }}
  # It must outlast the pods, whose ranks save together after the job is deleted.
  annotations: {helm.sh/resource-policy: keep}
spec:
  podSelector: {{ $pods }}
  policyTypes: [Ingress]
  ingress:
    # torch, NCCL and vLLM pick their ports as they start.
    - from:
        - podSelector: {{ $pods }}
        {{- range .Values.networkPolicy.peers }}
        - {{ toJson . }}
        {{- end }}
    # The platform admits these too, unless its own policies are off.
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: refine-platform
              app.kubernetes.io/instance: {{ quote .Values.platform }}
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [controller, prometheus]}
      ports: [{port: 9400}]
{{- end }}
