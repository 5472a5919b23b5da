apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-service-checks
rules:
  # What names a Service
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [list]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  # Its addresses
  - apiGroups: [""]
    resources: [services]
    verbs: [get]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # The value of a missing --remote-network
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
  # Whether a webhook's namespaceSelector picks the gateways
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-service-checks
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: kubeletdnat-service-checks
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: kubeletdnat
  - kind: ServiceAccount
    name: kubeletdnat-control-plane
    namespace: kubeletdnat
---
# Whether its objectSelector does
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeletdnat-service-checks
  namespace: kubeletdnat
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeletdnat-service-checks
  namespace: kubeletdnat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeletdnat-service-checks
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: User
    name: kubeletdnat
  - kind: ServiceAccount
    name: kubeletdnat-control-plane
    namespace: kubeletdnat
