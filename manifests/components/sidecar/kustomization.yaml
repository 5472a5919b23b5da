# Adds the control plane's sidecar to each workload that has the label below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../container
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
