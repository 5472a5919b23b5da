# Lets the container use iptables-legacy, or remove rules that were left there. List it last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
