{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitoring.enabled }}
{{- $tokens := include "tpu-discovery.tokenSecret" . }}
{{- $authority := and $monitoring.tls.caKey .Values.tls.existingSecret }}
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata: {{- include "tpu-discovery.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "tpu-discovery.selector" . | nindent 6 }}
  endpoints:
    - port: api
      path: /metrics
      scheme: {{ include "tpu-discovery.scheme" . }}
      interval: {{ quote $monitoring.interval }}
      {{- with $tokens }}
      authorization:
        type: Bearer
        credentials:
          secret: {name: {{ quote . }}, key: token}
      {{- end }}
      {{- if .Values.tls.existingSecret }}
      tls:
        serverName: {{ $monitoring.tls.serverName | default (include "tpu-discovery.host" .) | quote }}
        {{- with $authority }}
        ca:
          secret: {name: {{ quote . }}, key: {{ quote $monitoring.tls.caKey }}}
        {{- end }}
      {{- end }}
{{- with compact (list $tokens $authority) }}
{{- $name := printf "%s-collector" (include "tpu-discovery.name" $) }}
---
# Google's collector reads those Secrets itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson . }}
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: collector
    namespace: {{ quote $monitoring.podMonitoring.collectorNamespace }}
{{- end }}
{{- end }}
