# All that a control plane needs: the sidecar with the egress socket, which installs its own gateways, and the UDP
# Service. It patches each workload that has the label below, whose first container must be the API server, with a
# `command`. Use it for one control plane in a namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
configurations:
  - images.yaml
patches:
  - path: patch.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
  - path: apiserver.yaml
    target:
      labelSelector: kubeletdnat.io/run=true
  # These have no pod template. This patch always fails, and says why.
  - target:
      group: kamaji.clastix.io|k0smotron.io
      kind: TenantControlPlane|Cluster
    patch: |
      - {op: remove, path: "/this platform takes no kubeletdnat component: use its recipe in examples"}
