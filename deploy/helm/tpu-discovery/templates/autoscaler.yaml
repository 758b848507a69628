{{- if .Values.autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "tpu-discovery.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "tpu-discovery.name" . | quote }}
  minReplicas: {{ int .Values.replicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.autoscaling.targetCpuPercent }}}
  behavior:
    scaleDown:
      # One at a time, since a pod's waiters all move to the others.
      policies: [{type: Pods, value: 1, periodSeconds: 60}]
{{- end }}
