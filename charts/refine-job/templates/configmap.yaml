{{- $c := dict "Values" .Values "Release" .Release "plan" (include "job.plan" . | fromJson) -}}
{{- $data := dict "job.yaml" .Values.job -}}
{{- range $number, $path := keys .Values.files | sortAlpha -}}
  {{- if regexMatch "(^|/)(\\.|\\.\\.[^/]*)?(/|$)" $path -}}
    {{- fail (printf "files: %q must be a path within the working folder, such as code/rewards.py." $path) -}}
  {{- end -}}
  {{- $_ := set $data (printf "file-%d" $number) (get $.Values.files $path) -}}
{{- end -}}
{{- if gt (values $data | join "" | len) 1000000 -}}
  {{- fail "The job and its files are over 1 MB. Put data on S3 with `refine data push`, and large code in an image." -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "job.metadata" $c | nindent 2 }}
  # The platform makes a key that may write there, and nowhere else.
  annotations:
    refine/output: {{ toJson $c.plan.output }}
immutable: true
data: {{- toYaml $data | nindent 2 }}
