# Turns forwarding on in a gateway's pod, which only IPv6 needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
