# What `kubectl get nodes -o yaml` prints, cut down to the fields that decide the rules.
apiVersion: v1
items:
  - apiVersion: v1
    kind: Node
    metadata:
      name: worker
    status:
      addresses:
        - {type: InternalIP, address: 10.1.1.11}
        - {type: ExternalIP, address: 192.0.2.101}
      daemonEndpoints:
        kubeletEndpoint: {Port: 10250}
kind: List
