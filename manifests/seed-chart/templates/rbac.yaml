apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeletdnat-router
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: kubeletdnat-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: kubeletdnat-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kubeletdnat-router}
subjects:
  - {kind: ServiceAccount, name: kubeletdnat-router, namespace: {{ .Release.Namespace | quote }}}
