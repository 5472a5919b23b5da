# For the hosted cluster: an agent on each node, and the rights of agents and control planes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/namespace
  - ../../bases/rbac
  - ../../bases/member-rbac
  - admission.yaml
  - node-rbac.yaml
  - agent.yaml
components:
  - ../../components/container
  - ../../components/kernel-wireguard
  # Remove this if every node's kernel has WireGuard.
  - ../../components/wireguard-go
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
      - KUBELETDNAT_CLUSTER_CIDR=172.25.0.0/16
