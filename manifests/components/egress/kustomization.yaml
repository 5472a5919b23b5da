# All that a control plane needs beside the seed's router: the sidecar with the egress socket, which installs its own
# gateways. It patches each workload that has the label below, whose first container must be the API server, with a `command`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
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
