# All that the Kubernetes source needs. It never writes, and reads no Secret.
# For a service that runs with --namespace, a RoleBinding to this role in each of those namespaces will do.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: tpu-discovery
  namespace: default
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tpu-discovery
rules:
  - apiGroups: [""]
    resources: [pods, nodes] # without nodes, the hardware comes from node selectors and its health is unknown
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
kind: ClusterRoleBinding
metadata:
  name: tpu-discovery
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: tpu-discovery
subjects:
  - kind: ServiceAccount
    name: tpu-discovery
    namespace: default
