apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kubeletdnat
  labels:
    app.kubernetes.io/name: kubeletdnat
spec:
  podSelector:
    matchLabels:
      kubeletdnat.io/run: "true"
  policyTypes: [Ingress, Egress]
  ingress:
    # The API server and WireGuard. The metrics' port is in no Service: Prometheus and the routers call it, and so does
    # the seed's API server for `fleet`, which no selector can name.
    - ports:
        - {protocol: TCP, port: 6443}
        - {protocol: UDP, port: 7838}
        - {protocol: TCP, port: dnat-metrics}
  # Gateways call us, so the tunnel needs no rule here.
  egress:
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
    # etcd, in this namespace.
    - to:
        - podSelector: {}
      ports:
        - {protocol: TCP, port: 2379}
    # OIDC issuers and webhooks with a url, on the internet alone.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16, 240.0.0.0/4]
      ports:
        - {protocol: TCP, port: 443}
