# For the hosted cluster: all that the sidecar and the init container need behind a VPN.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
