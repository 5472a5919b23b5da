# For the hosted cluster: what a sidecar with --wireguard needs beside ../rbac.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - boards.yaml
  - rbac.yaml
