{{/*
Grafana's JSON for a file in dashboards/. In a query, SELECTED stands for the chosen runs or
servers, and NAMESPACE for all in their namespaces. A panel is a time series, unless it has `type`;
then it shows each series' last value. One with `row` starts a row of that title.
*/}}
{{- define "platform.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $namespace := "namespace=~\"$namespace\"" -}}
{{- $selected := printf "%s, %s=~\"$%s\"" $namespace .selector .selector -}}
{{- $panels := list -}}
{{- $x := 0 -}}
{{- $y := 0 -}}
{{- range $panel := .panels -}}
  {{- if or (eq $x 24) (and $panel.row (ne $x 0)) }}{{ $x = 0 }}{{ $y = add $y 8 }}{{ end -}}
  {{- with $panel.row -}}
    {{- $panels = append $panels (dict "id" (add1 (len $panels)) "title" . "type" "row" "collapsed" false "panels" list
      "targets" list "gridPos" (dict "w" 24 "h" 1 "x" 0 "y" $y)) -}}
    {{- $y = add1 $y -}}
  {{- end -}}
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
  {{- $panels = append $panels (dict "id" (add1 (len $panels)) "title" $panel.title "description" ($panel.description | default "")
    "type" ($panel.type | default "timeseries") "datasource" $source "targets" $targets "options" $options
    "fieldConfig" (dict "defaults" $defaults "overrides" list)
    "gridPos" (dict "w" 8 "h" 8 "x" $x "y" $y)) -}}
  {{- $x = add $x 8 -}}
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
