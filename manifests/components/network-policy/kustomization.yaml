# Narrows what a control plane's pods may send and receive. Add what else yours need: docs/security.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - policy.yaml
