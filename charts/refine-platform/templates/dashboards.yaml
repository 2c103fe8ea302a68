{{/*
Grafana's JSON for a file in dashboards/. In a query, SELECTED stands for the chosen runs or
servers, and NAMESPACE for all in their namespaces. A panel is a time series, unless it has `type`;
then it shows each series' last value.
*/}}
{{- define "platform.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $namespace := "namespace=~\"$namespace\"" -}}
{{- $selected := printf "%s, %s=~\"$%s\"" $namespace .selector .selector -}}
{{- $panels := list -}}
{{- range $number, $panel := .panels -}}
  {{- $isLast := hasKey $panel "type" -}}
  {{- $targets := list -}}
  {{- range $index, $query := $panel.queries -}}
    {{- $targets = append $targets (dict "refId" (substr $index (add1 $index | int) "ABCDEFGH") "datasource" $source
      "expr" (replace "SELECTED" $selected $query.expr | replace "NAMESPACE" $namespace) "legendFormat" $query.legend "instant" $isLast "range" (not $isLast)) -}}
  {{- end -}}
  {{- $options := dict "tooltip" (dict "mode" "multi") -}}
  {{- $defaults := dict "unit" ($panel.unit | default "short") "color" (dict "mode" "palette-classic") -}}
  {{- if $isLast -}}
    {{- $options = dict "reduceOptions" (dict "calcs" (list "lastNotNull")) "textMode" "value_and_name" "colorMode" "none" "graphMode" "none" -}}
  {{- end -}}
  {{- $panels = append $panels (dict "id" (add1 $number) "title" $panel.title "description" ($panel.description | default "")
    "type" ($panel.type | default "timeseries") "datasource" $source "targets" $targets "options" $options
    "fieldConfig" (dict "defaults" $defaults "overrides" list)
    "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $number 3)) "y" (mul 8 (div $number 3)))) -}}
{{- end -}}
{{- $variables := list (dict "name" "datasource" "label" "Prometheus" "type" "datasource" "query" "prometheus") -}}
{{- range list "namespace" .selector -}}
  {{- $filter := ternary "" ", namespace=~\"$namespace\"" (eq . "namespace") -}}
  {{- $query := printf "label_values(%s{%s!=\"\"%s}, %s)" $.listedBy $.selector $filter . -}}
  {{- $variables = append $variables (dict "name" . "label" (title .) "type" "query" "datasource" $source "query" $query "definition" $query
    "refresh" 2 "sort" 1 "multi" true "includeAll" true "allValue" (ternary ".*" ".+" (eq . "namespace"))
    "current" (dict "text" "All" "value" "$__all")) -}}
{{- end -}}
{{- dict "uid" .uid "title" .title "tags" (list "refine") "schemaVersion" 39 "refresh" "30s" "graphTooltip" 1
  "time" (dict "from" "now-6h" "to" "now") "templating" (dict "list" $variables) "panels" $panels
  "links" (list (dict "type" "dashboards" "tags" (list "refine") "includeVars" true "keepTime" true)) | toJson -}}
{{- end -}}

{{- $own := .Values.monitoring.dashboards -}}
{{- if or .Values.grafana.enabled $own.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: "{{ .Release.Name }}-dashboards"
  labels: {{ include "platform.selector" (list . "dashboards") | fromYaml | mergeOverwrite (ternary $own.labels dict $own.enabled | deepCopy) | toJson }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.yaml" }}
  {{- $dashboard := $.Files.Get $path | fromYaml }}
  {{ $dashboard.uid }}.json: {{ include "platform.dashboard" $dashboard | toJson }}
  {{- end }}
{{- end }}
