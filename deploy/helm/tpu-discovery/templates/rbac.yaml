{{- $source := .Values.sources.kubernetes }}
{{- if and $source.enabled $source.createRbac }}
{{- /* These live outside the release's namespace, so their names include it. */}}
{{- $name := printf "%s:%s" .Release.Namespace (include "tpu-discovery.name" .) }}
{{- range $namespace := $source.namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ quote $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods, nodes] # a Role cannot grant nodes; the hardware then comes from node selectors
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [list, watch]
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ quote $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "tpu-discovery.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ quote $name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "tpu-discovery.account" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
