apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.draining" . | nindent 10 }}
