{{- if .Values.serviceAccount.create }}
{{- $annotations := deepCopy (.Values.serviceAccount.annotations | default dict) }}
{{- with .Values.serviceAccount.googleServiceAccount }}
{{- $_ := set $annotations "iam.gke.io/gcp-service-account" . }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "tpu-discovery.account" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tpu-discovery.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
