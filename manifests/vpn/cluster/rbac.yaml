apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeletdnat-gateway
  namespace: kubeletdnat
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-gateway
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletdnat-gateway
subjects:
  - kind: ServiceAccount
    name: kubeletdnat-gateway
    namespace: kubeletdnat
