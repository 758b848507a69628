{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "tpu-discovery.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "tpu-discovery.labels" . | fromYaml) ($monitoring.serviceMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "tpu-discovery.selector" . | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      scheme: {{ include "tpu-discovery.scheme" . }}
      interval: {{ quote $monitoring.interval }}
      {{- with include "tpu-discovery.tokenSecret" . }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: token}
      {{- end }}
      {{- with .Values.tls.existingSecret }}
      tlsConfig:
        serverName: {{ $monitoring.tls.serverName | default (include "tpu-discovery.host" $) | quote }}
        {{- if $monitoring.tls.caKey }}
        ca:
          secret: {name: {{ quote . }}, key: {{ quote $monitoring.tls.caKey }}}
        {{- end }}
      {{- end }}
{{- end }}
