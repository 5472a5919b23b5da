# For the seed: an OpenVPN server on TCP, of which both ends are clients. See docs/tunnels.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - server.yaml
configMapGenerator:
  - name: kubeletdnat-vpn
    files:
      - server.conf
      - gateway=gateway.conf
    options:
      labels:
        app.kubernetes.io/name: kubeletdnat
