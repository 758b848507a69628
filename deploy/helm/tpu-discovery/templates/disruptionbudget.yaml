{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tpu-discovery.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ int .Values.disruptionBudget.maxUnavailable }}
  # A pod that never loaded a listing must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tpu-discovery.selector" . | nindent 6 }}
{{- end }}
