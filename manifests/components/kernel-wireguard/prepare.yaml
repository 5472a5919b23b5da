apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: kubeletdnat-prepare
          env:
            - name: KUBELETDNAT_WIREGUARD
              value: "true"
