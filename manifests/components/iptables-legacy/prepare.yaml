apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      initContainers:
        - name: kubeletdnat-prepare
          securityContext:
            capabilities:
              add: [NET_ADMIN, NET_RAW]
