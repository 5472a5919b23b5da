# For the seed: three API servers, whose sidecars the gateways call at one UDP address.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/apiserver
components:
  - ../../components/seed
  # Where the kernel has no WireGuard:
  # - ../../components/wireguard-go

# Values
namespace: hosted-cluster
replicas:
  - name: apiserver
    count: 3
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
      # The address or name of the Service kubeletdnat-wireguard, as the hosted cluster reaches it.
      - KUBELETDNAT_ENDPOINT=192.0.2.2:7838
      - KUBELETDNAT_NODE_ACCESS_NETWORK=10.254.0.0/16
      # For webhooks and aggregated APIs: the hosted cluster's pods, Services and nodes, the same at both ends.
      # Such as 10.244.0.0/16,10.96.0.0/16,10.1.0.0/16. Read docs/remote-networks.md first.
      - KUBELETDNAT_REMOTE_NETWORK=
      # What this pod dials in the seed at such addresses, beside DNS and etcd. Such as :5432.
      - KUBELETDNAT_KEEP_LOCAL=
      # Not the Service, which has no endpoint until this sidecar is ready.
      - KUBELETDNAT_MASTER=https://127.0.0.1:6443
      - KUBELETDNAT_PROBE_PERIOD=5m
  - name: apiserver
    literals:
      - ADVERTISE_ADDRESS=192.0.2.1
      - ETCD_SERVERS=https://etcd:2379
      - SERVICE_CIDR=10.96.0.0/16
