apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: forwarding
          image: kubeletdnat
          envFrom:
            - configMapRef:
                name: kubeletdnat
          {{- include "kubeletdnat.forwarding" . | nindent 10 }}
