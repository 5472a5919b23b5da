# Adds the control plane's sidecar to each workload that has the label below.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
components:
  - ../container
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
  - path: prepare.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
  # Last, since the workload's own init containers may dial the seed at any address.
  - target:
      labelSelector: kubeletdnat.io/run=true
    patch: |
      - {op: move, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/-}
