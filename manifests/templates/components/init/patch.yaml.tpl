apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: kubeletdnat
          image: kubeletdnat
          envFrom:
            - configMapRef:
                name: kubeletdnat
          {{- include "kubeletdnat.once" "reconcile" | nindent 10 }}
          {{- include "kubeletdnat.confined" (list "NET_ADMIN") | nindent 10 }}
          {{- include "kubeletdnat.mounts" (list "kubeletdnat-kubeconfig") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "kubeletdnat-kubeconfig") | nindent 6 }}
