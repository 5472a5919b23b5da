apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeletdnat-node
  namespace: kubeletdnat
---
# RBAC cannot narrow the patch to one Node or one field. admission.yaml does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-node
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [kubeletdnat-replicas]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-node
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletdnat-node
subjects:
  - kind: ServiceAccount
    name: kubeletdnat-node
    namespace: kubeletdnat
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeletdnat-node
  namespace: kubeletdnat
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeletdnat-node
  namespace: kubeletdnat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeletdnat-node
subjects:
  - kind: ServiceAccount
    name: kubeletdnat-node
    namespace: kubeletdnat
