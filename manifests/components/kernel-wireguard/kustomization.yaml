# --wireguard, where the kernel has it. Elsewhere add ../wireguard-go.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
  - path: prepare.yaml
    target:
      annotationSelector: kubeletdnat.io/prepare=true
  # That has put it first. See ../sidecar.
  - target:
      annotationSelector: kubeletdnat.io/prepare=true
    patch: |
      - {op: move, from: /spec/template/spec/initContainers/0, path: /spec/template/spec/initContainers/-}
