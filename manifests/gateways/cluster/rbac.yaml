apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeletdnat-wireguard-gateway
  namespace: kubeletdnat
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-wireguard-gateway
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [kubeletdnat-replicas, kubeletdnat-gateways]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies]
    resourceNames: [kubeletdnat-gateways]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-wireguard-gateway
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletdnat-wireguard-gateway
subjects:
  - kind: ServiceAccount
    name: kubeletdnat-wireguard-gateway
    namespace: kubeletdnat
---
# RBAC cannot tell a gateway's Lease from a replica's. admission.yaml does.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeletdnat-wireguard-gateway
  namespace: kubeletdnat
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeletdnat-wireguard-gateway
  namespace: kubeletdnat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeletdnat-wireguard-gateway
subjects:
  - kind: ServiceAccount
    name: kubeletdnat-wireguard-gateway
    namespace: kubeletdnat
