# An OpenVPN client for either end. The Secret `vpn-client` holds client.conf and the files that it names.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/openvpn=true
