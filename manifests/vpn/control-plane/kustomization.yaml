# For the seed: an API server, a VPN client and the sidecar in one pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../bases/apiserver
components:
  - ../../components/openvpn
  - ../../components/sidecar

# Values
namespace: hosted-cluster
images:
  - name: kubeletdnat
    newName: registry.example/kubeletdnat
    newTag: 0.2.0
  - name: kube-apiserver
    newName: registry.example/kube-apiserver
    newTag: v1.34.1
  # Our image has OpenVPN too.
  - name: openvpn
    newName: registry.example/openvpn
    newTag: "2.6"
configMapGenerator:
  - name: kubeletdnat
    literals:
      - KUBELETDNAT_NODE_ACCESS_NETWORK=10.254.0.0/16
      # For webhooks and aggregated APIs: the hosted cluster's pods, Services and nodes, the same at both ends.
      # Such as 10.244.0.0/16,10.96.0.0/16,10.1.0.0/16. Read docs/remote-networks.md first.
      - KUBELETDNAT_REMOTE_NETWORK=
      # What this pod dials in the seed at such addresses, beside DNS and etcd. Such as :5432.
      # With remote networks and components/openvpn-server, that includes :1194.
      - KUBELETDNAT_KEEP_LOCAL=
      # Not the Service, which has no endpoint until this sidecar is ready.
      - KUBELETDNAT_MASTER=https://127.0.0.1:6443
      - KUBELETDNAT_PROBE_PERIOD=5m
  - name: apiserver
    literals:
      - ADVERTISE_ADDRESS=192.0.2.1
      - ETCD_SERVERS=https://etcd:2379
      - SERVICE_CIDR=10.96.0.0/16
