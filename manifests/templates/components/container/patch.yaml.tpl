apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        kubeletdnat.io/run: "true"
    spec:
      containers:
        - name: kubeletdnat
          image: kubeletdnat
          envFrom:
            - configMapRef:
                name: kubeletdnat
          {{- include "kubeletdnat.container" . | nindent 10 }}
