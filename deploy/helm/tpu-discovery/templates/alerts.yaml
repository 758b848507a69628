{{- $monitoring := .Values.monitoring }}
{{- if ($monitoring.alerts).enabled }}
{{- $name := include "tpu-discovery.name" . }}
{{- /* Both kinds of monitor give the job this name. */}}
{{- $rules := .Files.Get "alerts.yml" | replace `job=~".*tpu-discovery.*"` (printf "job=%q" $name) | fromYaml }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "tpu-discovery.labels" . | fromYaml) ($monitoring.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- if $monitoring.podMonitoring.enabled }}
{{- /* Older releases of the managed collector refuse a group with no interval. */}}
{{- range $rules.groups }}{{ $_ := set . "interval" "1m" }}{{ end }}
---
apiVersion: monitoring.googleapis.com/v1
kind: Rules
metadata: {{- include "tpu-discovery.metadata" . | nindent 2 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
