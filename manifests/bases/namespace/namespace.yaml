apiVersion: v1
kind: Namespace
metadata:
  name: kubeletdnat
  labels:
    # The baseline level does not allow NET_ADMIN.
    pod-security.kubernetes.io/enforce: privileged
