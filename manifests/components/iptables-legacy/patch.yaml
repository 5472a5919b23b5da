apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: kubeletdnat
          securityContext:
            capabilities:
              add: [NET_ADMIN, NET_RAW]
