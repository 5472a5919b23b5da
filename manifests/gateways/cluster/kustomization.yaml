# For the hosted cluster: two WireGuard gateways, and the rights of both ends.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/namespace
  - ../../bases/rbac
  - ../../bases/member-rbac
  - admission.yaml
  - rbac.yaml
  - gateway.yaml
components:
  - ../../components/control-plane-account
  - ../../components/container
  # For IPv6:
  # - ../../components/forwarding
  - ../../components/kernel-wireguard
  # Where the kernel has no WireGuard:
  # - ../../components/wireguard-go
namespace: kubeletdnat

# Values
images:
  - name: kubeletdnat
    newName: registry.example/kubeletdnat
    newTag: 0.2.0
configMapGenerator:
  - name: kubeletdnat
    literals:
      - KUBELETDNAT_NODE_ACCESS_NETWORK=10.254.0.0/16
      # For webhooks and aggregated APIs: the hosted cluster's pods, Services and nodes, the same at both ends.
      # Such as 10.244.0.0/16,10.96.0.0/16,10.1.0.0/16. Read docs/remote-networks.md first.
      - KUBELETDNAT_REMOTE_NETWORK=
      # How long a leaving gateway carries its streams. For more, raise terminationGracePeriodSeconds too.
      - KUBELETDNAT_DRAIN_TIMEOUT=5m
