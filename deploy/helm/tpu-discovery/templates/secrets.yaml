{{- with .Values.access.tokens }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "tpu-discovery.tokenSecret" $ | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
data:
  tokens: {{ join "\n" . | b64enc | quote }}
  token: {{ first . | b64enc | quote }}
{{- end }}
{{- with .Values.sources.inventory }}
---
# A Secret, because what gcloud prints includes SSH keys and start-up scripts.
apiVersion: v1
kind: Secret
metadata:
  name: {{ printf "%s-inventory" (include "tpu-discovery.name" $) | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
data:
  inventory.yaml: {{ b64enc . | quote }}
{{- end }}
