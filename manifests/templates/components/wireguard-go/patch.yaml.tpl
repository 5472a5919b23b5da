apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          {{- include "kubeletdnat.mounts" (list "tun") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "tun") | nindent 6 }}
