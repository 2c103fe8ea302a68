{{- $v := .Values -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,28}[a-z0-9])?$" .Release.Name) -}}
  {{- fail (printf "The name %q cannot be part of a Service's. Use at most 30 small letters, digits and hyphens, with a letter first." .Release.Name) -}}
{{- end -}}
{{- if and $v.minio.enabled (or $v.store.endpoint $v.store.region) -}}
  {{- fail "store.endpoint and store.region are for an outside S3. Set minio.enabled=false, or remove them." -}}
{{- end -}}
{{- if not (or $v.minio.enabled $v.store.secret $v.serviceAccounts.job.annotations) -}}
  {{- fail "An outside S3 needs store.secret, a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a cloud identity in serviceAccounts.job.annotations." -}}
{{- end -}}
{{- if not (or $v.minio.enabled $v.store.endpoint) -}}
  {{- if or (regexMatch "^s3://runs(/|$)" $v.store.runs) (regexMatch "^s3://data(/|$)" $v.store.uploads) -}}
    {{- fail "On AWS, the buckets `runs` and `data` are someone else's. Set store.runs and store.uploads to addresses in a bucket of yours." -}}
  {{- end -}}
{{- end -}}
{{- if and $v.minio.enabled (eq (include "platform.storeSecret" .) (include "platform.readSecret" .)) -}}
  {{- fail "store.readSecret must be another Secret than store.secret, since its key may only read. Remove it, and one is generated." -}}
{{- end -}}
{{- if contains "PRIVATE KEY" $v.authorities -}}
  {{- fail "`authorities` holds a private key, which every job would see. Give only the certificates." -}}
{{- end -}}
# What refine-job and the `refine` command take from the platform.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "platform.metadata" (list . "platform") | nindent 2 }}
data:
  runs: {{ trimSuffix "/" $v.store.runs | toJson }}
  uploads: {{ trimSuffix "/" $v.store.uploads | toJson }}
  ownStore: {{ quote $v.minio.enabled }}
  registry: {{ quote $v.image.registry }}
  tag: {{ $v.image.tag | default .Chart.AppVersion | quote }}
  digests: {{ toJson $v.image.digests | quote }}
  imagePullSecrets: {{ join "," $v.imagePullSecrets | quote }}
  storeSecret: {{ include "platform.storeSecret" . | quote }}
  apiKeySecret: {{ include "platform.apiKeySecret" . | quote }}
  hubTokenSecret: {{ quote $v.hubTokenSecret }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "platform.metadata" (list . "store") | nindent 2 }}
data:
  AWS_ENDPOINT_URL: {{ ternary (printf "http://%s-minio.%s.svc:9000" .Release.Name .Release.Namespace) $v.store.endpoint $v.minio.enabled | quote }}
  AWS_REGION: {{ quote $v.store.region }}
  {{- with $v.proxy.url }}
  # There is no HTTP_PROXY: plain HTTP is what the pods speak among themselves.
  HTTPS_PROXY: {{ quote . }}
  NO_PROXY: {{ concat (list "localhost" "127.0.0.1" "::1" ".svc" ".cluster.local") $v.proxy.except | join "," | quote }}
  {{- end }}
{{- with $v.authorities }}
  REFINE_EXTRA_CA_FILE: /etc/refine-authorities/ca.crt
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "platform.metadata" (list $ "authorities") | nindent 2 }}
data:
  ca.crt: {{ toJson . }}
{{- end }}
