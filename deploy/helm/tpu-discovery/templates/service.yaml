apiVersion: v1
kind: Service
metadata: {{- include "tpu-discovery.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type | quote }}
  {{- if ne .Values.service.type "ClusterIP" }}
  # Keeps the caller's address, for allowed networks and /whoami.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "tpu-discovery.selector" . | nindent 4 }}
  ports:
    - name: api
      port: {{ int .Values.service.port }}
      targetPort: api
      appProtocol: {{ include "tpu-discovery.scheme" . }}
