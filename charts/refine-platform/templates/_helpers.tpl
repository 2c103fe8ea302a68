{{/* Most of these take a list: the root context, and the name of a part such as `minio`. */}}

{{- define "platform.selector" -}}
app.kubernetes.io/name: refine-platform
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 | quote }}
{{- end -}}

{{- define "platform.metadata" -}}
name: {{ printf "%s-%s" (first .).Release.Name (index . 1) | quote }}
labels: {{- include "platform.selector" . | nindent 2 }}
{{- end -}}

{{/* Also takes the part's values. */}}
{{- define "platform.pod" -}}
{{- $v := (first .).Values -}}
enableServiceLinks: false
automountServiceAccountToken: {{ has (index . 1) (list "prometheus" "controller") }}
securityContext: {{- toYaml $v.podSecurityContext | nindent 2 }}
{{- with $v.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "priorityClassName" "schedulerName" "runtimeClassName" }}
{{- with $value }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes the root context and a part's values. Gives JSON, with the store's for what they leave empty. */}}
{{- define "platform.placement" -}}
{{- $place := dict -}}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" -}}
  {{- $_ := set $place $key (get (last $) $key | default (get (first $).Values.minio $key)) -}}
{{- end -}}
{{- toJson $place -}}
{{- end -}}

{{/* Takes the root context and an image. */}}
{{- define "platform.container" -}}
{{- $v := (first .).Values -}}
image: {{ last . | quote }}
imagePullPolicy: {{ $v.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml $v.securityContext | nindent 2 }}
{{- end -}}

{{/* Takes the root context and the name of one of Refine's images. */}}
{{- define "platform.image" -}}
{{- $image := (first .).Values.image -}}
{{- $name := printf "%s:%s" (last .) ($image.tag | default (first .).Chart.AppVersion) -}}
{{- with get $image.digests (last .) }}{{ $name = printf "%s@%s" (splitList "@" $name | first) . }}{{ end -}}
{{- with $image.registry }}{{ . }}/{{ end }}{{ $name }}
{{- end -}}

{{/* Also takes a port. */}}
{{- define "platform.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "platform.metadata" . | nindent 2 }}
spec:
  selector: {{- include "platform.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ last . }}, targetPort: http}
{{- end -}}

{{/* Also takes the part's `volume`. */}}
{{- define "platform.claim" -}}
{{- $volume := last . -}}
{{- if not $volume.existingClaim -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "platform.metadata" . | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $volume.size }}}
{{- end }}
{{- end -}}

{{/* The people's key. It is empty where each reaches an outside S3 with an identity of their own. */}}
{{- define "platform.storeSecret" -}}
{{- .Values.store.secret | default (ternary (printf "%s-store" .Release.Name) "" .Values.minio.enabled) -}}
{{- end -}}

{{/* Takes the root context, and `job` or `server`. Gives that key, unless they have a cloud's role. */}}
{{- define "platform.sharedSecret" -}}
{{- $v := (first .).Values -}}
{{- $role := get ((get $v.serviceAccounts (last .)).annotations | default dict) "eks.amazonaws.com/role-arn" -}}
{{- if or $v.minio.enabled (not $role) }}{{ include "platform.storeSecret" (first .) }}{{ end -}}
{{- end -}}

{{- define "platform.readSecret" -}}
{{- $shared := include "platform.sharedSecret" (list . "server") -}}
{{- .Values.store.readSecret | default (ternary (printf "%s-store-read" .Release.Name) $shared .Values.minio.enabled) -}}
{{- end -}}

{{- define "platform.apiKeySecret" -}}
{{- .Values.apiKeySecret | default (printf "%s-api-key" .Release.Name) -}}
{{- end -}}

{{- define "platform.grafanaSecret" -}}
{{- .Values.grafana.secret | default (printf "%s-grafana" .Release.Name) -}}
{{- end -}}

{{/* How a model server reads the store, and the key that it asks for. It ends within `env`. */}}
{{- define "platform.access" -}}
envFrom:
  - configMapRef: {name: "{{ .Release.Name }}-store"}
  {{- with include "platform.readSecret" . }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
env:
  - name: REFINE_API_KEY
    valueFrom: {secretKeyRef: {name: {{ include "platform.apiKeySecret" . | quote }}, key: REFINE_API_KEY}}
{{- end -}}

{{/* Takes the root context and a server's own values. Gives JSON with the defaults filled in. */}}
{{- define "platform.model" -}}
{{- $model := deepCopy (first .).Values.modelDefaults -}}
{{- range $key, $value := last . }}{{ $_ := set $model $key $value }}{{ end -}}
{{- if kindIs "invalid" $model.gpus }}{{ $_ := set $model "gpus" (ternary 1 0 (eq $model.engine "vllm")) }}{{ end -}}
{{- set $model "servedName" ($model.servedName | default $model.model) | toJson -}}
{{- end -}}

{{/* Text as it is: Kubernetes would put variables in the place of $(NAME). */}}
{{- define "platform.text" -}}
{{- kindIs "string" . | ternary . (toJson .) | replace "$" "$$" | toJson -}}
{{- end -}}
