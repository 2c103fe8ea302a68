{{/* A pod template. Beside .plan it takes .container, a name, and .first, if it is node 0's. */}}
{{- define "job.pod" -}}
{{- $v := .Values -}}
{{- $labels := include "job.labels" . | fromYaml -}}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" .container -}}
{{- if $v.networkPolicy.enabled }}{{ $_ := set $labels "refine/isolated" "true" }}{{ end -}}
{{- if not $v.istioInjection -}}
  {{- $_ := set $labels "sidecar.istio.io/inject" "false" -}}
  {{- $_ := set $annotations "sidecar.istio.io/inject" "false" -}}
{{- end -}}
{{- with $v.rdma.networks }}{{ $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (join "," .) }}{{ end -}}
metadata:
  labels: {{- merge $labels $v.podLabels | toYaml | nindent 4 }}
  annotations: {{- merge $annotations $v.podAnnotations | toYaml | nindent 4 }}
spec:
  {{- if ne $v.launcher "pytorchjob" }}
  restartPolicy: Never
  {{- end }}
  {{- if eq $v.launcher "job" }}
  subdomain: {{ .plan.name | quote }}
  {{- end }}
  terminationGracePeriodSeconds: {{ int .plan.grace }}
  enableServiceLinks: false
  # As process 1, the runner would miss an early SIGTERM, and have to collect orphans.
  shareProcessNamespace: true
  automountServiceAccountToken: {{ not (empty $v.serviceAccountName) }}
  serviceAccountName: {{ $v.serviceAccountName | default (printf "%s-job" $v.platform) | quote }}
  {{- range $key := list "priorityClassName" "schedulerName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" }}
  {{- with get $v $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with .plan.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext: {{- toYaml $v.podSecurityContext | nindent 4 }}
  {{- if and .first .plan.rolloutModel }}
  initContainers:
    - {{- include "job.rolloutServer" . | nindent 6 }}
  {{- end }}
  containers:
    - name: {{ .container }}
      args:
        - run
        - /etc/refine/job.yaml
        - {{ include "job.text" (printf "--output=%s" .plan.output) }}
        {{- range $v.overrides }}
        - {{ include "job.text" (printf "--set=%s" .) }}
        {{- end }}
      ports:
        - {name: metrics, containerPort: 9400}
        {{- if eq $v.launcher "pytorchjob" }}
        - {name: pytorchjob-port, containerPort: 23456}
        {{- end }}
      # The runner ends a run that stands still. This is for a runner that is frozen itself.
      livenessProbe:
        httpGet: {path: /healthz, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: {{ div $v.stallSeconds 10 | add 6 }}
      resources: {{- include "job.resources" (list . $v.resources .plan.gpus (include "job.disk" .)) | nindent 8 }}
      {{- include "job.container" . | nindent 6 }}
        - {name: REFINE_METRICS_PORT, value: "9400"}
        - {name: REFINE_GPUS, value: "{{ int .plan.gpus }}"}
        - name: REFINE_NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - {name: REFINE_RUN_LABEL, value: {{ quote .Release.Name }}}
        - {name: REFINE_SERVER_WAIT_SECONDS, value: "{{ int $v.serverWaitSeconds }}"}
        {{- with $v.apiKeySecret }}
        - name: REFINE_API_KEY
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: REFINE_API_KEY}}
        {{- end }}
        {{- if not (hasKey $v.env "REFINE_API_KEY_HOSTS") }}
        - name: POD_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        {{- $local := printf "%s-*.$(POD_NAMESPACE)" $v.platform }}
        - name: REFINE_API_KEY_HOSTS
          value: {{ printf "%s-*,%s,%s.svc,%s.svc.cluster.local" $v.platform $local $local $local | quote }}
        {{- end }}
        {{- if eq $v.launcher "job" }}
        - {name: PET_NNODES, value: "{{ int .plan.nodes }}"}
        - {name: PET_NPROC_PER_NODE, value: "{{ int .plan.ranks }}"}
        - {name: PET_MASTER_ADDR, value: "{{ .plan.name }}-0.{{ .plan.name }}"}
        - {name: PET_MASTER_PORT, value: "29500"}
        - name: PET_NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
        {{- else if and (eq $v.launcher "pytorchjob") (not .plan.hasMaster) }}
        - {name: PET_MASTER_ADDR, value: "{{ .plan.name }}-worker-0"}
        - {name: PET_MASTER_PORT, value: "23456"}
        - name: PET_NODE_RANK
          valueFrom:
            fieldRef:
              fieldPath: metadata.labels['training.kubeflow.org/replica-index']
        {{- end }}
  volumes: {{- include "job.volumes" . | nindent 4 }}
{{- end -}}

{{/* A sidecar starts and ends with the job. It has no key, so it listens within the pod only. */}}
{{- define "job.rolloutServer" -}}
{{- $server := .Values.rolloutServer -}}
name: rollouts
restartPolicy: Always
args:
  - serve
  - --engine=vllm
  - --
  - {{ include "job.text" .plan.rolloutModel }}
  - --tensor-parallel-size={{ int $server.gpus }}
  - --logprobs-mode=processed_logprobs
  - '--weight-transfer-config={"backend": "nccl"}'
  {{- if .plan.trustsCode }}
  - --trust-remote-code
  {{- end }}
  {{- range $server.args }}
  - {{ include "job.text" . }}
  {{- end }}
resources: {{- include "job.resources" (list . $server.resources $server.gpus "") | nindent 2 }}
{{ include "job.container" . }}
  - {name: REFINE_API_KEY, value: ""}
  - {name: VLLM_SERVER_DEV_MODE, value: "1"}
  # The two containers cannot see each other's GPUs, so NCCL must take them for two machines.
  - {name: NCCL_HOSTID, value: {{ printf "%s-rollouts" .plan.name | quote }}}
{{- end -}}

{{/* What both containers have. It ends within the list of variables. */}}
{{- define "job.container" -}}
{{- $v := .Values -}}
image: {{ quote .plan.image }}
imagePullPolicy: {{ $v.image.pullPolicy }}
command: [refine]
workingDir: /job
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml $v.securityContext | nindent 2 }}
volumeMounts:
  - {name: job, mountPath: /etc/refine}
  - {name: files, mountPath: /job}
  - {name: shm, mountPath: /dev/shm}
  - {name: scratch, mountPath: /scratch}
  - {name: tmp, mountPath: /tmp}
  - {name: authorities, mountPath: /etc/refine-authorities}
  {{- if $v.modelCacheClaim }}
  - {name: model-cache, mountPath: /cache}
  {{- end }}
  {{- range $v.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
envFrom:
  - configMapRef: {name: {{ printf "%s-store" $v.platform | quote }}}
  - secretRef: {name: {{ include "job.keys" . }}}
  {{- range prepend $v.envSecrets $v.storeSecret | compact }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
env:
  {{- $env := dict "HOME" "/scratch" "REFINE_STORE_RETRY_SECONDS" 300
    "REFINE_JOIN_SECONDS" (int $v.joinSeconds) "REFINE_STALL_SECONDS" (int $v.stallSeconds) -}}
  {{- if $v.modelCacheClaim }}{{ $_ := set $env "HF_HOME" "/cache" }}{{ end -}}
  {{- range $name, $value := merge dict $v.env $v.nccl $env }}
  - {name: {{ quote $name }}, value: {{ include "job.text" (kindIs "string" $value | ternary $value (toJson $value)) }}}
  {{- end }}
  {{- with $v.hubTokenSecret }}
  - name: HF_TOKEN
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN}}
  {{- end }}
{{- end -}}

{{/* How much of the node's disk the pod needs. With a volume for scratch, only /tmp and the log. */}}
{{- define "job.disk" -}}
{{- $usual := max 5 (mul 20 .plan.gpus) | printf "%dGi" -}}
{{- empty .Values.scratch.storageClass | ternary (.Values.scratch.size | default $usual) "2Gi" -}}
{{- end -}}

{{/* Takes the context, a container's resources, its GPUs, and its share of the node's disk. */}}
{{- define "job.resources" -}}
{{- $v := (index . 0).Values -}}
{{- $resources := index . 1 | deepCopy -}}
{{- $limits := $resources.limits | default dict -}}
{{- $requests := $resources.requests | default dict -}}
{{- $gpus := index . 2 | int -}}
{{- range $name, $amount := dict "cpu" (max 1 $gpus | toString) "memory" (max 4 (mul 8 $gpus) | printf "%dGi") "ephemeral-storage" (index . 3) -}}
  {{- if and $amount (not (or (hasKey $requests $name) (hasKey $limits $name))) }}{{ $_ := set $requests $name $amount }}{{ end -}}
{{- end -}}
{{- /* Kueue may never admit a job that names a resource which its queue does not cover, even as 0. */ -}}
{{- if eq (get $requests "ephemeral-storage" | toString) "0" }}{{ $_ := unset $requests "ephemeral-storage" }}{{ end -}}
{{- if $requests }}{{ $_ := set $resources "requests" $requests }}{{ end -}}
{{- with index . 2 }}{{ $_ := set $limits $v.gpuResource (toString (int .)) }}{{ end -}}
{{- with $v.rdma.resource }}{{ $_ := set $limits . (toString (int $v.rdma.count)) }}{{ end -}}
{{- if $limits }}{{ $_ := set $resources "limits" $limits }}{{ end -}}
{{- toYaml $resources -}}
{{- end -}}

{{- define "job.volumes" -}}
{{- $v := .Values -}}
- name: job
  configMap:
    name: {{ quote .plan.name }}
    items: [{key: job.yaml, path: job.yaml}]
- name: files
  {{- if $v.files }}
  configMap:
    name: {{ quote .plan.name }}
    items:
      {{- range $number, $path := keys $v.files | sortAlpha }}
      - {key: file-{{ $number }}, path: {{ toJson $path }}}
      {{- end }}
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: shm
  emptyDir: {medium: Memory, sizeLimit: {{ quote $v.sharedMemory }}}
- name: tmp
  emptyDir: {}
- name: authorities
  configMap: {name: "{{ $v.platform }}-authorities", optional: true}
- name: scratch
  {{- if $v.scratch.storageClass }}
  ephemeral:
    volumeClaimTemplate:
      spec:
        accessModes: [ReadWriteOnce]
        storageClassName: {{ quote $v.scratch.storageClass }}
        resources:
          requests:
            storage: {{ required "scratch.storageClass needs a scratch.size, such as 200Gi." $v.scratch.size | quote }}
  {{- else }}
  emptyDir: {{ ternary (dict "sizeLimit" $v.scratch.size) dict (ne $v.scratch.size "") | toJson }}
  {{- end }}
{{- with $v.modelCacheClaim }}
- name: model-cache
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- range $v.volumes }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{/*
The Job of the launchers `job` and `trainjob`. When one pod ends with 137, 143 or 175 or is lost,
the runners end the others alike, and each is replaced. The platform's controller limits restarts.
*/}}
{{- define "job.indexed" -}}
completionMode: Indexed
completions: {{ int .plan.nodes }}
parallelism: {{ int .plan.nodes }}
activeDeadlineSeconds: {{ int .Values.deadlineSeconds }}
# Counted for all pods together, failures would soon put ten minutes before each restart.
backoffLimitPerIndex: 1000000
# Else a pod that is lost at the very end would wait for ever for the others.
successPolicy:
  rules:
    - succeededIndexes: "0"
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions:
        - {type: DisruptionTarget, status: "True"}
    - action: FailJob
      onExitCodes: {containerName: {{ .container }}, operator: NotIn, values: [137, 143, 175]}
template: {{- include "job.pod" . | nindent 2 }}
{{- end -}}
