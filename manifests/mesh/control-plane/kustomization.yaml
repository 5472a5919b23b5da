# For the seed: an API server whose sidecar is a member of the mesh.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/apiserver
components:
  - ../../components/mesh-member

# Values
namespace: hosted-cluster
images:
  - name: kubeletdnat
    newName: registry.example/kubeletdnat
    newTag: 0.2.0
  - name: kube-apiserver
    newName: registry.example/kube-apiserver
    newTag: v1.34.1
configMapGenerator:
  - name: kubeletdnat
    literals:
      - KUBELETDNAT_NODE_ACCESS_NETWORK=10.254.0.0/16
      - KUBELETDNAT_CLUSTER_CIDR=172.25.0.0/16
      # Not the Service, which has no endpoint until this sidecar is ready.
      - KUBELETDNAT_MASTER=https://127.0.0.1:6443
      - KUBELETDNAT_PROBE_PERIOD=5m
  - name: apiserver
    literals:
      - ADVERTISE_ADDRESS=192.0.2.1
      - ETCD_SERVERS=https://etcd:2379
      - SERVICE_CIDR=10.96.0.0/16
