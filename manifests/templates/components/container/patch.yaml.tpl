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
          {{- include "kubeletdnat.mounts" (list "kubeletdnat-run") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "kubeletdnat-run") | nindent 6 }}
