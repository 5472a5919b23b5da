# What each flag of `kubeletdnat run` takes. A test holds this to the program's own parsers.
# A value is one of `words`, or a whole number in `range`, or it passes `check`, which is in templates/_values.tpl and
# which `is` puts into words. With `list` it is several, between commas. An empty entry takes any text.
aggregator-routing: &switch {words: ["true", "false", t, f, "1", "0"]}
allowed-port: {list: true, words: [any], range: [1, 65535]}
backend: {words: [auto, nftables, iptables, iptables-nft, iptables-legacy]}
chain-name: {check: chain, is: a name for a chain of our own}
cluster-cidr: &cidrs {list: true, check: cidr, is: a CIDR}
context: {}
default-kubelet-port: &port {range: [1, 65535]}
drain-timeout: &duration {words: ["0"], check: duration, is: a duration of up to a year}
egress-socket: {}
endpoint: {check: endpoint, is: "auto, or a HOST[:PORT] that another host can reach"}
events: *switch
exclude-cidr: *cidrs
extra-port: {list: true, range: [1, 65535]}
gateway-pod: {}
host-bits: {range: [0, 32]}
install-gateways: {}
keep-local: {list: true, check: exemption, is: "a CIDR, ADDRESS:PORT or :PORT"}
key-file: {}
kubeconfig: {}
listen-port: *port
log-debug: *switch
log-format: {words: [json, console]}
master: {}
max-chain-rules: {range: [0, 1000000000]}
member-namespace: {}
member-network: *cidrs
member-ttl: &period {check: period, is: a duration from 10ms to a year}
metrics-address: {}
mtu: &mtu {words: ["0"], range: [576, 65535]}
no-routes: *switch
node-access-network: *cidrs
node-cidr: *cidrs
node-name: {}
nodes: {}
on-clash: {words: [report, reassign]}
path-mtu: *mtu
pod-cidr: *cidrs
probe-period: *duration
ready-timeout: *duration
relist-period: *period
remote-network:
  list: true
  words: [private]
  check: remap
  is: a CIDR in a private range, or a CIDR=CIDR of one size that a tunnel can carry
resync-period: *period
role: {}
route: *cidrs
seal: *switch
selector: {check: selector, is: a label selector}
target-address-types: {list: true, words: [InternalIP, ExternalIP]}
timeout: *duration
tls-server-name: {}
tunnel-endpoint: {list: true, check: destination, is: "an ADDRESS[:PORT]"}
vpn-interface: {check: interface, is: a name for an interface}
watch-timeout: *period
wireguard: *switch
