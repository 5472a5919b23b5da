image:
  repository: registry.example/kubeletdnat
  # The default is the chart's appVersion. To pin a digest, write TAG@sha256:DIGEST.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# These two must be the same in the control plane.
# Where nodes are mapped to: one unused network for each address family.
nodeAccessNetworks: [10.254.0.0/16]
# This cluster's pods, Services and nodes, or [private] for every private range.
# Without them the control plane reaches only kubelets.
remoteNetworks: []

# Any other flag, for every pod, such as {on-clash: reassign, node-cidr: [10.1.0.0/16]}.
flags: {}
# Other variables, such as {GOMAXPROCS: 2} for wireguard-go.
env: {}

# Mounts /dev/net/tun, for nodes whose kernel has no WireGuard.
wireguardGo: false
# Adds NET_RAW, to use iptables-legacy or to take over rules that were left there.
iptablesLegacy: false

# No CPU limit: where the kernel has no WireGuard, this container carries the tunnel's packets.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
  limits:
    # Room for `kubectl exec … doctor`, which is as large as the process beside it.
    memory: 256Mi

# Pods that are their own WireGuard tunnel.
gateways:
  enabled: true
  replicas: 2
  # For these pods alone. A leaving gateway carries its streams for up to drain-timeout.
  flags: {drain-timeout: 5m}
  nodeSelector: {}
  tolerations: []
  # Reaches kubelets before the CNI works. Such gateways cannot reach ClusterIPs.
  hostNetwork: false

# An agent on each node, with or without the gateways.
mesh:
  enabled: false
  # Only if the mesh is to carry traffic between pods, in place of the CNI. They may not overlap remoteNetworks.
  clusterCIDRs: []
  # For the agents alone, such as {endpoint: auto}.
  flags: {}
  # How long an uninstall waits for every node to be cleaned.
  cleanupSeconds: 120

# One gateway with an OpenVPN client, for networks that allow only TCP.
vpn:
  enabled: false
  # It holds client.conf, and any files that it names.
  secretName: vpn-client
  flags: {}
  nodeSelector: {}
  tolerations: []

# The sidecar's rights in this cluster.
controlPlane:
  # Makes a token for its kubeconfig. The user `kubeletdnat` has the same rights, if you prefer a certificate.
  token: true
  # Lets doctor and the probe list the webhooks and aggregated APIs, to dial them.
  serviceChecks: true
  # For --events.
  events: false

# A PodMonitor, alert rules and a dashboard. It needs the Prometheus Operator.
monitoring:
  enabled: false
  # What your Prometheus selects monitors and rules by.
  labels:
    release: prometheus
