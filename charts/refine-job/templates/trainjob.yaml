{{- if eq .Values.launcher "trainjob" -}}
{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) "container" "node" "first" true -}}
{{- if not (kindIs "invalid" .Values.ttlSecondsAfterFinished) -}}
  {{- fail "A TrainJob has no ttlSecondsAfterFinished. Remove it, or use another launcher." -}}
{{- end -}}
# Trainer refuses a job whose runtime is not there yet. Helm creates kinds in alphabetical order,
# so only as a List does the runtime come first.
apiVersion: v1
kind: List
items:
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainingRuntime
    metadata: {{- include "job.metadata" $c | nindent 6 }}
        trainer.kubeflow.org/framework: torch
    spec:
      mlPolicy:
        numNodes: {{ int $c.plan.nodes }}
        torch: {}
      template:
        spec:
          network:
            publishNotReadyAddresses: true
          replicatedJobs:
            - name: node
              template:
                metadata:
                  # By this and the container's name, Trainer finds where to add the PET_* variables.
                  labels:
                    trainer.kubeflow.org/trainjob-ancestor-step: trainer
                spec: {{- include "job.indexed" $c | nindent 18 }}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata: {{- include "job.workloadMetadata" $c | nindent 2 }}
spec:
  runtimeRef:
    apiGroup: trainer.kubeflow.org
    kind: TrainingRuntime
    name: {{ quote $c.plan.name }}
  trainer:
    numNodes: {{ int $c.plan.nodes }}
    numProcPerNode: {{ int $c.plan.ranks }}
{{- end }}
