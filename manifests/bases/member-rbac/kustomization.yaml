# For the hosted cluster: what a sidecar with --wireguard needs beside ../rbac.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # Members announce themselves in these policies, and may change them. Never bind them.
  - boards.yaml
  - admission.yaml
  - rbac.yaml
