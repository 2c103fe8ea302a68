{{- range $name, $given := .Values.models }}
{{- $own := include "platform.model" (list $ $given) | fromJson -}}
{{- $part := list $ $name -}}
{{- $gpus := int $own.gpus -}}
{{- if has $name (list "minio" "prometheus" "grafana" "controller" "issuer" "test") -}}
  {{- fail (printf "models.%s: the platform uses that name itself. Pick another." $name) -}}
{{- end -}}
{{- if not $own.model -}}
  {{- fail (printf "models.%s needs `model`: a hub name or s3://BUCKET/PATH." $name) -}}
{{- end -}}
{{- if and $own.abstain (not (regexMatch "^(s3://|/)" $own.model)) -}}
  {{- fail (printf "models.%s: abstain needs an audited run. Set model to s3://BUCKET/RUN." $name) -}}
{{- end -}}
{{- if and (eq $own.engine "vllm") (not $gpus) -}}
  {{- fail (printf "models.%s: vLLM needs a GPU. For a CPU, set engine to transformers." $name) -}}
{{- end -}}
{{- $resources := $own.resources -}}
{{- $requests := $resources.requests | default dict -}}
{{- if not (or (hasKey $requests "ephemeral-storage") (hasKey ($resources.limits | default dict) "ephemeral-storage")) -}}
  {{- $isCached := and (ne $own.modelCacheClaim "") (not (hasPrefix "s3://" $own.model)) -}}
  {{- $disk := ternary 2 (max 5 (mul 40 $gpus)) $isCached | printf "%dGi" -}}
  {{- $_ := set $resources "requests" (set $requests "ephemeral-storage" $disk) -}}
{{- end -}}
{{- if eq (get $requests "ephemeral-storage" | toString) "0" }}{{ $_ := unset $requests "ephemeral-storage" }}{{ end -}}
{{- $labels := include "platform.selector" $part | fromYaml -}}
{{- with $own.queue }}{{ $_ := set $labels "kueue.x-k8s.io/queue-name" . }}{{ end -}}
{{- $labels = merge $labels $own.labels -}}
{{- if $gpus }}{{ $_ := set $resources "limits" (set ($resources.limits | default dict) $own.gpuResource (toString $gpus)) }}{{ end -}}
{{- $image := include "platform.image" (list $ ($own.imageName | default (ternary "refine-server" "refine" (gt $gpus 0)))) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "{{ $.Release.Name }}-{{ $name }}"
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: {{ int $own.replicas }}
  progressDeadlineSeconds: {{ add (int $own.startupSeconds) 600 }}
  # A new pod may need the old one's GPUs.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "platform.selector" $part | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict "refine/platform" $.Release.Name "refine/server" $name) $labels | toYaml | nindent 8 }}
      annotations:
        refine/config: {{ list $.Values.proxy $.Values.authorities | toJson | sha256sum | quote }}
    spec:
      serviceAccountName: "{{ $.Release.Name }}-server"
      {{- include "platform.pod" (append $part $own) | nindent 6 }}
      containers:
        - name: server
          {{- include "platform.container" (list $ $image) | nindent 10 }}
          command: [refine]
          args:
            - serve
            - --engine={{ $own.engine }}
            - --host=0.0.0.0
            {{- if $own.abstain }}
            - --abstain
            {{- end }}
            - {{ include "platform.text" (printf "--name=%s" $own.servedName) }}
            - --
            - {{ include "platform.text" $own.model }}
            {{- if eq $own.engine "vllm" }}
            - --tensor-parallel-size={{ $gpus }}
            {{- end }}
            {{- range $own.args }}
            - {{ include "platform.text" . }}
            {{- end }}
          {{- include "platform.access" $ | nindent 10 }}
            - name: REFINE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- $env := dict "HOME" "/scratch" "REFINE_STORE_RETRY_SECONDS" "300" "REFINE_GPUS" $gpus -}}
            {{- if $own.modelCacheClaim }}{{ $_ := set $env "HF_HOME" "/cache" }}{{ end -}}
            {{- range $key, $value := merge dict $own.env $env }}
            - {name: {{ quote $key }}, value: {{ include "platform.text" $value }}}
            {{- end }}
            {{- with $.Values.hubTokenSecret }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: HF_TOKEN}}
            {{- end }}
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div (add (int $own.startupSeconds) 4) 5 }}
          {{- range list "readinessProbe" "livenessProbe" }}
          {{ . }}:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: {{ ternary 3 12 (eq . "readinessProbe") }}
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: scratch, mountPath: /scratch}
            - {name: tmp, mountPath: /tmp}
            - {name: authorities, mountPath: /etc/refine-authorities}
            {{- if $own.modelCacheClaim }}
            - {name: model-cache, mountPath: /cache}
            {{- end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $own.sharedMemory }}}
        - {name: scratch, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: authorities
          configMap: {name: "{{ $.Release.Name }}-authorities", optional: true}
        {{- with $own.modelCacheClaim }}
        - name: model-cache
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
---
{{ include "platform.service" (append $part 8000) }}
{{- end }}
