# A control plane announces itself in a Lease, and deletes those of dead replicas and gateways.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeletdnat-member
  namespace: kubeletdnat
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeletdnat-member
  namespace: kubeletdnat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeletdnat-member
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: kubeletdnat
---
# It reads both boards, and writes its own. With `create` it puts back one that was deleted.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-member
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [kubeletdnat-replicas, kubeletdnat-gateways]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [kubeletdnat-replicas]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-member
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletdnat-member
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: kubeletdnat
