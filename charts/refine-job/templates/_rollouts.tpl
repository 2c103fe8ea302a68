{{/*
Takes the values and the job. Gives, as JSON, the `stages` with `vllm_mode: server`: each one's
`name`, its server's `url`, and the given `model` that it descends from. A job with a `method` counts
as one stage. It refuses overrides that would change these unseen.
*/}}
{{- define "job.rollouts" -}}
{{- $v := first . -}}
{{- $job := last . -}}
{{- $isPipeline := hasKey $job "stages" -}}
{{- $entries := ternary $job.stages (list $job) $isPipeline -}}
{{- if not (and $entries (kindIs "slice" $entries)) -}}
  {{- fail "The job's `stages` is not a list of stages. Try the file with `refine check`." -}}
{{- end -}}
{{- $set := dict -}}
{{- range $v.overrides -}}
  {{- $parts := splitn "=" 2 . -}}
  {{- $_ := set $set $parts._0 $parts._1 -}}
{{- end -}}

{{- $policy := get $set "model" | default $job.model | default "" | toString -}}
{{- $models := dict "base" $policy -}}
{{- $found := list -}}
{{- $read := list "stages" -}}
{{- range $entry := $entries -}}
  {{- if or (not (kindIs "map" $entry)) (and $isPipeline (not $entry.kind)) -}}
    {{- fail "Each of the job's `stages` needs a `kind`. Try the file with `refine check`." -}}
  {{- end -}}
  {{- $name := ternary ($entry.name | default $entry.kind) $job.method $isPipeline | toString -}}
  {{- $prefix := ternary (printf "%s." $name) "" $isPipeline -}}
  {{- $model := $policy -}}
  {{- if $isPipeline -}}
    {{- $read = concat $read (list $name (print $prefix "kind") (print $prefix "name")) -}}
    {{- $model = get $set (print $prefix "model") | default $entry.model | default $policy | toString -}}
    {{- if hasPrefix "stage:" $model -}}
      {{- $model = get $models (trimPrefix "stage:" $model | splitList "." | first) | default $policy -}}
    {{- end -}}
    {{- $_ := set $models $name $model -}}
    {{- /* REFINER with a frozen `generator` makes no policy either. */ -}}
    {{- if not (or (eq (toString $entry.kind) "reward_model") $entry.generator) }}{{ $policy = $model }}{{ end -}}
  {{- end -}}

  {{- /* The keys stand in the entry itself, or in one of its sections. */ -}}
  {{- $own := pick $entry "vllm_mode" "vllm_server_base_url" -}}
  {{- range $key, $section := $entry -}}
    {{- if kindIs "map" $section -}}
      {{- with pick $section "vllm_mode" "vllm_server_base_url" -}}
        {{- $own = merge $own . -}}
        {{- $read = append $read (print $prefix $key) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- if eq (toString $own.vllm_mode) "server" -}}
    {{- $url := $own.vllm_server_base_url | default "http://127.0.0.1:8000" | toString -}}
    {{- $found = append $found (dict "name" $name "url" $url "model" $model) -}}
  {{- end -}}
{{- end -}}

{{- range $key, $value := $set -}}
  {{- $text := printf "%s=%s" $key $value -}}
  {{- if or (has $key $read) (hasPrefix "stages." $key) (regexMatch "\\bvllm_(mode|server_base_url)\\b" $text) -}}
    {{- fail (printf "overrides: the chart reads the key of %q itself. Change it in the job file." $text) -}}
  {{- end -}}
{{- end -}}
{{- dict "stages" $found | toJson -}}
{{- end -}}
