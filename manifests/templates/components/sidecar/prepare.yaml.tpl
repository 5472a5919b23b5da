apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  annotations:
    # By this the other components know that there is an init container to patch.
    kubeletdnat.io/prepare: "true"
spec:
  template:
    spec:
      initContainers:
        # The API server starts beside the sidecar. Without this, its first calls to a webhook would enter the seed.
        - name: kubeletdnat-prepare
          image: kubeletdnat
          envFrom:
            - configMapRef:
                name: kubeletdnat
          env:
            - {name: KUBELETDNAT_SEAL, value: "true"}
          {{- include "kubeletdnat.once" "prepare" | nindent 10 }}
          {{- include "kubeletdnat.confined" (list "NET_ADMIN") | nindent 10 }}
          {{- include "kubeletdnat.mounts" (list "kubeletdnat-kubeconfig" "kubeletdnat-run") | nindent 10 }}
