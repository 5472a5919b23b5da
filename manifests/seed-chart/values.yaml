image:
  repository: registry.example/kubeletdnat
  # The default is the chart's appVersion. To pin a digest, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2
# The balancer's time to notice a new router, and again to forget an old one.
balancerSeconds: 20
nodeSelector: {}
tolerations: []
# Every tenant depends on these pods, so name a class that is no lower than the control planes'.
priorityClassName: ""
# No CPU limit: the router bounds its own work, and a throttled one would be late with handshakes.
resources:
  requests:
    # Its share of a busy node, when many handshakes come at once.
    cpu: 200m
    memory: 64Mi
  limits:
    # Room for `kubectl exec … doctor`.
    memory: 256Mi

# docs/platforms.md says what to set on each cloud.
service:
  # Or NodePort, where there is no UDP balancer.
  type: LoadBalancer
  # What gateways dial at a balancer, and at a node.
  port: 7838
  nodePort: 30838
  loadBalancerIP: ""
  loadBalancerClass: ""
  annotations: {}
  # The default is Local for a balancer, which keeps the callers' addresses, and Cluster for a NodePort.
  externalTrafficPolicy: ""
  # Adds a TCP port, for a balancer that can check only a port of the Service.
  tcpHealthCheck: false
  # IPv4, IPv6 or both. IPv6 adds a privileged init container, which turns its forwarding on.
  ipFamilies: [IPv4]

networkPolicy:
  enabled: true
  # Those of the seed's API server, before and after its Service's translation.
  apiPorts: [443, 6443]

# A PodMonitor, alert rules and a dashboard, for the routers and every control plane. It needs the Prometheus Operator.
monitoring:
  enabled: false
  # What your Prometheus selects monitors and rules by.
  labels:
    release: prometheus
