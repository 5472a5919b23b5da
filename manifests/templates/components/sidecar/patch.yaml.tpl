apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.sidecar" 8090 | nindent 10 }}
          env:
            {{- include "kubeletdnat.readyTimeout" . | nindent 12 }}
            - {name: KUBELETDNAT_SEAL, value: "true"}
          {{- include "kubeletdnat.mounts" (list "kubeletdnat-kubeconfig" "kubeletdnat-run") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "kubeletdnat-kubeconfig" "kubeletdnat-run") | nindent 6 }}
