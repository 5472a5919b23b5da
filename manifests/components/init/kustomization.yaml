# Programs a short-lived pod once, before its other containers start.
# Never use it in the API server's own pod: that server would wait for it, and it for that server.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/init=true
