{{/* What follows from the values, the job file and the platform, as JSON. */}}
{{- define "job.plan" -}}
{{- $v := .Values -}}
{{- $name := .Release.Name -}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,34}[a-z0-9])?$" $name) -}}
  {{- fail (printf "The name %q cannot be part of its pods' host names. Use at most 36 small letters, digits and hyphens, with a letter first." $name) -}}
{{- end -}}
{{- $job := required "There is no job. Give --set-file job=FILE." $v.job | fromYaml -}}
{{- if or (hasKey $job "Error") (not (or $job.method (hasKey $job "stages"))) -}}
  {{- fail "The value `job` is not the text of a job file. Give --set-file job=FILE, and try the file with `refine check`." -}}
{{- end -}}
{{- range $v.overrides -}}
  {{- if regexMatch "^(output|resources(\\.[a-z_]+)?|checkpoint(\\.grace_seconds)?)=" . -}}
    {{- fail (printf "overrides: the chart reads the key of %q itself. Change it in the job file, or use the values output, nodes and gpusPerNode." .) -}}
  {{- end -}}
{{- end -}}
{{- $platform := (lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-platform" $v.platform)).data | default dict -}}
{{- if and $platform (not (hasKey $platform "digests")) -}}
  {{- fail (printf "The platform %q is from an earlier release, and cannot give a job its keys. Upgrade it with `helm upgrade`." $v.platform) -}}
{{- end -}}

{{- $asked := $job.resources | default dict -}}
{{- $nodes := $v.nodes | default $asked.nodes | default 1 | int -}}
{{- $gpus := ternary ($asked.gpus_per_node | default 0) $v.gpusPerNode (kindIs "invalid" $v.gpusPerNode) | int -}}
{{- if or (lt $nodes 1) (gt $nodes 9999) (lt $gpus 0) -}}
  {{- fail "The job's resources.nodes must be from 1 to 9999, and its gpus_per_node 0 or more." -}}
{{- end -}}

{{- $saving := ($job.checkpoint | default dict).grace_seconds | default 100 | float64 | ceil | int -}}
{{- $grace := ternary (add $saving 20) $v.gracePeriodSeconds (kindIs "invalid" $v.gracePeriodSeconds) | int -}}
{{- if lt $grace (add $saving 10 | int) -}}
  {{- fail (printf "gracePeriodSeconds=%d would kill a pod while it saves. Use %d or more, or lower the job's checkpoint.grace_seconds." $grace (add $saving 10)) -}}
{{- end -}}

{{- $output := $job.output | default "" | toString -}}
{{- if not (hasPrefix "s3://" $output) }}{{ $output = "" }}{{ end -}}
{{- $output = $v.output | default $output -}}
{{- if not $platform -}}
  {{- $missing := list -}}
  {{- if not $output }}{{ $missing = append $missing (printf "output (such as s3://runs/%s)" $name) }}{{ end -}}
  {{- if kindIs "invalid" $v.image.registry }}{{ $missing = append $missing "image.registry (\"\" for none)" }}{{ end -}}
  {{- if not (or $v.image.tag $v.image.digest) }}{{ $missing = append $missing "image.tag or image.digest" }}{{ end -}}
  {{- with $missing -}}
    {{- fail (printf "Helm sees no platform %q in the namespace %s. Install it first. To render without a cluster, set: %s." $v.platform $.Release.Namespace (join ", " .)) -}}
  {{- end -}}
{{- end -}}

{{- $model := "" -}}
{{- $served := "" -}}
{{- range (include "job.rollouts" (list $v $job) | fromJson).stages -}}
  {{- if regexMatch "^https?://(localhost|127\\.[0-9.]+|\\[::1\\])([:/]|$)" .url -}}
    {{- if not (regexMatch "^http://(localhost|127\\.0\\.0\\.1):8000$" .url) -}}
      {{- fail (printf "No server is at %s in a pod. Remove vllm_server_base_url, and the chart starts one." .url) -}}
    {{- end -}}
    {{- if and (gt $nodes 1) (ne $v.launcher "pytorchjob") -}}
      {{- fail (printf "Under the launcher %s all pods are alike, so each would get a rollout server. Use pytorchjob, or set vllm_server_base_url to a server of your own." $v.launcher) -}}
    {{- end -}}
    {{- if not $gpus -}}
      {{- fail "The rollout server of this chart takes its weights from GPU to GPU. Set resources.gpus_per_node, or remove vllm_mode." -}}
    {{- end -}}
    {{- if and $model (ne $model .model) -}}
      {{- fail (printf "The stages %s and %s descend from different models, %s and %s, and the chart's one rollout server runs only one. Remove vllm_mode from one of them, or set its vllm_server_base_url to a server of your own." $served .name $model .model) -}}
    {{- end -}}
    {{- $model = .model -}}
    {{- $served = .name -}}
  {{- else if and $gpus $v.networkPolicy.enabled (not $v.networkPolicy.peers) -}}
    {{- fail (printf "The rollout server at %s calls the job back for its weights, and the job's network policy would keep it out. Set networkPolicy.peers to where it runs, such as [{podSelector: {matchLabels: {app: rollouts}}}]." .url) -}}
  {{- end -}}
{{- end -}}

{{- $image := $v.image.name | default (ternary "refine-trainer" "refine" (gt $gpus 0)) -}}
{{- $pin := $v.image.digest -}}
{{- if not (or $pin $v.image.tag) }}{{ $pin = get ($platform.digests | default "{}" | fromJson) $image }}{{ end -}}
{{- with $v.image.tag | default $platform.tag }}{{ $image = printf "%s:%s" $image . }}{{ end -}}
{{- with $pin }}{{ $image = printf "%s@%s" (splitList "@" $image | first) . }}{{ end -}}
{{- with $v.image.registry | default $platform.registry }}{{ $image = printf "%s/%s" . $image }}{{ end -}}

{{- $plan := dict "nodes" $nodes "gpus" $gpus "ranks" (max 1 $gpus) "grace" $grace "image" $image
  "output" ($output | default (printf "%s/%s" $platform.runs $name))
  "rolloutModel" $model
  "hasMaster" (and (eq $v.launcher "pytorchjob") (or (eq $nodes 1) (ne $model "")))
  "trustsCode" (eq (toString $job.trust_remote_code) "true")
  "pullSecrets" ($v.imagePullSecrets | default (splitList "," ($platform.imagePullSecrets | default "") | compact)) -}}
{{/* A job's pods cannot be changed, so any change makes a new job, which resumes the run. */}}
{{- $digest := list $v $plan .Chart.Version | toJson | sha256sum | trunc 6 -}}
{{- set $plan "name" (printf "%s-%s" $name $digest) | toJson -}}
{{- end -}}

{{/* The templates below take the root context, with the plan added as .plan. */}}
{{- define "job.labels" -}}
{{- $own := dict "app.kubernetes.io/name" "refine-job" "app.kubernetes.io/instance" .Release.Name
  "refine/workload" .plan.name "refine/platform" .Values.platform -}}
{{- merge $own .Values.labels | toYaml -}}
{{- end -}}

{{- define "job.metadata" -}}
name: {{ .plan.name | quote }}
labels:
  {{- include "job.labels" . | nindent 2 }}
{{- end -}}

{{- define "job.workloadMetadata" -}}
{{ include "job.metadata" . }}
  {{- with .Values.queue }}
  kueue.x-k8s.io/queue-name: {{ quote . }}
  {{- end }}
annotations:
  refine/output: {{ toJson .plan.output }}
  refine/nodes: "{{ int .plan.nodes }}"
  refine/ranks-per-node: "{{ int .plan.ranks }}"
  refine/max-restarts: "{{ int .Values.maxRestarts }}"
  refine/start-seconds: "{{ int .Values.startSeconds }}"
  refine/deadline-seconds: "{{ int .Values.deadlineSeconds }}"
  refine/gpu-resource: {{ quote .Values.gpuResource }}
{{- end -}}

{{/* The Secret in which the platform puts the job's keys. */}}
{{- define "job.keys" -}}
{{- printf "%s-job-keys" .plan.name | quote -}}
{{- end -}}

{{/* Text as it is: Kubernetes would put variables in the place of $(NAME). */}}
{{- define "job.text" -}}
{{- toString . | replace "$" "$$" | toJson -}}
{{- end -}}
