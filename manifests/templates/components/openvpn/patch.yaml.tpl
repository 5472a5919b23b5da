apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: vpn
          image: openvpn
          {{- include "kubeletdnat.openvpn" . | nindent 10 }}
          {{- include "kubeletdnat.mounts" (list "tun" "vpn-client") | nindent 10 }}
      {{- include "kubeletdnat.volumes" (list "tun" "vpn-client") | nindent 6 }}
