"""Flags and environment, as one frozen and checked value.

`Config` is the only list of flags. The parser, the help text and the test of the manual all read it.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_network
from typing import Any, NamedTuple

from chains.addresses import Destination, Network, host_network, is_within, overlap, parse_destination
from chains.ruleset import Exemption, Remap
from kubeletdnat.config import remote, twins, values
from kubeletdnat.config.role import CONTROL_PLANE, ROLES, Role
from kubeletdnat.config.selector import Selector
from kubeletdnat.errors import InputError

PREFIX = "KUBELETDNAT_"  # of every variable
LONGEST_SETTINGS = 4096  # characters, in an announcement
BACKENDS = ("auto", "nftables", "iptables", "iptables-nft", "iptables-legacy")
# A range set aside for benchmarks and a unique local one: neither is likely to be in use.
DEFAULT_MEMBER_NETWORKS = (ip_network("198.19.0.0/16"), ip_network("fd6b:646e:6174::/64"))


class Flag(NamedTuple):
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], object]
    help: str
    repeats: bool
    commands: tuple[str, ...]  # empty if every command takes it

    @property
    def variable(self) -> str:
        return PREFIX + self.name.removeprefix("--").replace("-", "_").upper()


def _flag(usage: str, parse: Callable[[str], object], default: object, text: str, *commands: str) -> Any:
    name, _, metavar = usage.partition(" ")
    flag = Flag(name, metavar, parse, text, isinstance(default, tuple) and metavar.endswith("..."), commands)
    return field(default=default, metadata={"flag": flag})


@dataclass(frozen=True)
class Config:
    # fmt: off
    # Where Nodes come from
    kubeconfig: str | None = _flag(
        "--kubeconfig FILE", str, None, "default: KUBECONFIG, then in-cluster, then ~/.kube/config")
    context: str | None = _flag(
        "--context NAME", str, None, "the kubeconfig's context; default: its current one")
    master: str | None = _flag(
        "--master URL", str, None, "the API server, in place of the kubeconfig's")
    tls_server_name: str | None = _flag(
        "--tls-server-name NAME", str, None, "the name that the API server's certificate must have")
    nodes_file: str | None = _flag(
        "--nodes FILE", str, None, "read Nodes from a JSON or YAML file, or - for stdin; not for run")
    selector: Selector | None = _flag(
        "--selector LABELS", Selector.parse, None, "use only the Nodes that match this label selector")
    timeout: float = _flag(
        "--timeout DURATION", values.duration, 30.0,
        "how long a one-shot command waits for the API server, or 0 for one try; default: 30s")

    # Role and mapping
    role: Role = _flag(
        "--role ROLE", lambda text: ROLES[values.one_of(*ROLES)(text)], CONTROL_PLANE,
        "control-plane, gateway, node (an agent on each), or router; default: control-plane")
    access_networks: tuple[Network, ...] = _flag(
        "--node-access-network CIDR...", values.network, (),
        "the network that nodes are mapped into, one for each address family; required for rules alone")
    host_bits: int | None = _flag(
        "--host-bits N", values.integer(0, 32), None,
        "low bits of an IPv4 address that are kept; default: 16, or fewer if the network is smaller")
    on_clash: str = _flag(
        "--on-clash ACTION", values.one_of("report", "reassign"), "report",
        "report or reassign a node whose access address is taken; default: report")
    target_types: tuple[str, ...] = _flag(
        "--target-address-types TYPE...", values.one_of("InternalIP", "ExternalIP"), ("InternalIP",),
        "InternalIP or ExternalIP, in order of preference; default: InternalIP")
    node_cidrs: tuple[Network, ...] = _flag(
        "--node-cidr CIDR...", values.network, (), "use only node addresses in these networks")
    exclude_cidrs: tuple[Network, ...] = _flag(
        "--exclude-cidr CIDR...", values.network, (), "never use node addresses in these networks")
    default_port: int = _flag(
        "--default-kubelet-port PORT", values.port, 10250, "for a Node that gives none; default: 10250")
    extra_ports: tuple[int, ...] = _flag(
        "--extra-port PORT...", values.port, (), "more TCP ports to translate on every node")
    allowed_ports: tuple[int, ...] = _flag(
        "--allowed-port PORT...", values.port_or_any, (),
        "the kubelet ports that a Node may give, or any; default: 10000 and up, and --default-kubelet-port")

    # Remote networks
    remote_networks: tuple[Remap, ...] = _flag(
        "--remote-network CIDR[=CIDR]...", remote.remote_network, (),
        "a network of the hosted cluster, and optionally its transit network; or private for all such ranges")
    keep_local: tuple[Exemption, ...] = _flag(
        "--keep-local CIDR|ADDRESS:PORT|:PORT...", remote.exemption, (),
        "what stays on the seed's side, beside ports 53 and 2379, the API server and the tunnel's endpoints")
    aggregator_routing: bool = _flag(
        "--aggregator-routing", values.boolean, False,
        "the API server has --enable-aggregator-routing, so doctor and the probe dial no ClusterIP")

    # One container
    egress_socket: str | None = _flag(
        "--egress-socket PATH", values.socket_path, None,
        "serve the API server's egress selector on this Unix socket, and capture nothing else")
    gateway_image: str | None = _flag(
        "--install-gateways IMAGE", values.image, None,
        "install WireGuard gateways in the hosted cluster, and keep them right; implies --wireguard")
    gateway_pod: str = _flag(
        "--gateway-pod JSON", values.pod_fields, "{}",
        "fields for the spec of their pods, such as nodeSelector, imagePullSecrets or hostNetwork")

    # Netfilter
    backend: str = _flag(
        "--backend NAME", values.one_of(*BACKENDS), "auto",
        "auto, nftables, iptables, iptables-nft or iptables-legacy; default: auto")
    chain_name: str = _flag(
        "--chain-name NAME", values.chain_name, "node-access-dnat",
        "the iptables chain; default: node-access-dnat")
    max_chain_rules: int = _flag(
        "--max-chain-rules N", values.integer(0, 10**9), 512,
        "split the iptables chain above this many rules, or 0 for never; default: 512")

    # The tunnel
    vpn_interface: str | None = _flag(
        "--vpn-interface NAME", values.interface_name, None,
        "the tunnel; default: tun0, or clusternet with --wireguard")
    routes: tuple[Network, ...] = _flag(
        "--route CIDR...", values.network, (),
        "more networks to reach through the VPN, such as pods or services")
    no_routes: bool = _flag(
        "--no-routes", values.boolean, False, "leave the routing table alone")
    tunnel_endpoints: tuple[Destination, ...] = _flag(
        "--tunnel-endpoint ADDRESS[:PORT]...", values.destination, (),
        "the VPN's server, which no route, and no rule for that port, may capture")
    path_mtu: int | None = _flag(
        "--path-mtu BYTES", values.mtu, None,
        "clamp TCP to fit this MTU, or 0 for never; default: 1280 on a gateway or with --wireguard, else 0")
    seal: bool = _flag(
        "--seal", values.boolean, False,
        "let nothing into a control plane by the tunnel but answers; always so with --wireguard")

    # WireGuard
    wireguard: bool = _flag(
        "--wireguard", values.boolean, False, "be the tunnel too, by gateways or by an agent on each node")
    cluster_cidrs: tuple[Network, ...] = _flag(
        "--cluster-cidr CIDR...", values.network, (), "the pod network, which is routed into the tunnel")
    node_name: str | None = _flag(
        "--node-name NAME", values.object_name, None, "our own Node; default: NODE_NAME, then the host name")
    pod_cidrs: tuple[Network, ...] = _flag(
        "--pod-cidr CIDR...", values.network, (), "set as our Node's pod CIDR if it has none")
    key_file: str | None = _flag(
        "--key-file FILE", str, None,
        "the private key, made if missing; default: /var/lib/kubeletdnat/wireguard.key on a node, else none")
    endpoint: str | None = _flag(
        "--endpoint HOST[:PORT]", values.endpoint, None,
        "where peers can reach us, or auto for our outgoing address")
    listen_port: int = _flag(
        "--listen-port PORT", values.port, 7838, "WireGuard's UDP port; default: 7838")
    mtu: int = _flag(
        "--mtu BYTES", values.mtu, 0,
        "of the WireGuard interface; default: 80 less than the default route's, at most 1420")
    member_networks: tuple[Network, ...] = _flag(
        "--member-network CIDR...", values.network, (),
        "where replicas and gateways take tunnel addresses; default: 198.19.0.0/16, fd6b:646e:6174::/64")
    member_namespace: str = _flag(
        "--member-namespace NAME", values.object_name, "kube-system",
        "where replicas and gateways announce themselves in Leases; default: kube-system")
    member_ttl: float = _flag(
        "--member-ttl DURATION", values.period, 300.0,
        "how long peers keep a replica or gateway that neither renews its Lease nor is heard; default: 5m")
    drain_timeout: float = _flag(
        "--drain-timeout DURATION", values.duration, 20.0,
        "how long a leaving gateway goes on carrying its streams; default: 20s")

    # Logs
    log_format: str | None = _flag(
        "--log-format FORMAT", values.one_of("json", "console"), None,
        "json or console; default: console on a terminal, else json")
    log_debug: bool = _flag(
        "--log-debug", values.boolean, False, "log each change of a Node, field by field")

    # The running sidecar
    metrics_address: tuple[str, int] | None = _flag(
        "--metrics-address [HOST]:PORT", values.listen_address, ("", 8090),
        "serves /metrics, /healthz and /readyz, or 0 for off; default: :8090")
    ready_timeout: float = _flag(
        "--ready-timeout DURATION", values.duration, 0.0,
        "turn ready after this long even with no good round; default: 0, never")
    probe_period: float = _flag(
        "--probe-period DURATION", values.duration, 0.0,
        "connect to every kubelet this often; default: 0, never")
    events: bool = _flag(
        "--events", values.boolean, False, "record an Event on a Node when its problem begins or ends")
    watch_timeout: float = _flag(
        "--watch-timeout DURATION", values.period, 90.0,
        "reconnect a watch that has been silent this long; default: 90s")
    relist_period: float = _flag(
        "--relist-period DURATION", values.period, 3600.0,
        "list all Nodes afresh about this often; default: 1h")
    resync_period: float = _flag(
        "--resync-period DURATION", values.period, 30.0,
        "how often to look for drift unprompted; default: 30s")

    # For single commands
    output: str = _flag(
        "--output FORMAT", values.one_of("text", "json"), "text", "text or json; default: text",
        "plan", "status", "doctor", "fleet")
    exit_code: bool = _flag(
        "--exit-code", values.boolean, False, "exit 3 when there are changes", "plan")
    format: str = _flag(
        "--format FORMAT", values.one_of("iptables", "ip6tables", "nft", "json"), "iptables",
        "iptables, ip6tables, nft or json; default: iptables", "render")
    purge: bool = _flag(
        "--purge", values.boolean, False,
        "also delete the key file, our annotations on the Node, or the installed gateways", "cleanup")
    # fmt: on
    is_kubermatic: bool = False  # we run as kubeletdnat-controller
    names_remote_networks: bool = True  # or else they are only the default

    @cached_property
    def has_socket(self) -> bool:
        """Whether the API server asks for each connection. Then no rule captures any."""
        return self.role.dials and bool(self.egress_socket)

    @cached_property
    def refuses(self) -> bool:
        """Whether a connect to a node that we cannot reach is refused. Otherwise it leaves by the seed."""
        return self.role.dials and not (self.is_kubermatic or self.has_socket)

    @cached_property
    def interface(self) -> str:
        return self.vpn_interface or ("clusternet" if self.wireguard else "tun0")

    @cached_property
    def own_node(self) -> str | None:
        """The Node that we stand for, if any."""
        return self.node_name if self.role.has_node else None

    @cached_property
    def own_lease(self) -> str | None:
        """Its label."""
        return self.role.own_lease if self.wireguard else None

    @cached_property
    def watched_leases(self) -> tuple[str, ...]:
        return self.role.watched_leases if self.wireguard else ()

    @cached_property
    def key_path(self) -> str | None:
        return self.key_file or self.role.key_file

    @cached_property
    def access_by_family(self) -> dict[int, Network]:
        return {network.version: network for network in self.access_networks}

    @cached_property
    def routed_networks(self) -> tuple[Network, ...]:
        """Those that cross the tunnel with their own addresses."""
        return self.routes + (self.cluster_cidrs if self.wireguard else ())

    @cached_property
    def families(self) -> tuple[int, ...]:
        """Those that cross the tunnel."""
        networks = self.access_networks + self.routed_networks + self.transit_networks
        return tuple(sorted({network.version for network in networks}))

    @cached_property
    def tunnel_networks(self) -> tuple[Network, ...]:
        """The member network of each family that crosses the mesh."""
        by_family: dict[int, Network] = {
            net.version: net for net in DEFAULT_MEMBER_NETWORKS + self.member_networks
        }
        return tuple(by_family[family] for family in self.families) if self.wireguard else ()

    @cached_property
    def protected_endpoints(self) -> frozenset[Destination]:
        return frozenset(endpoint for endpoint in self.tunnel_endpoints if endpoint.port)

    @cached_property
    def transit_networks(self) -> tuple[Network, ...]:
        return tuple(transit for _, transit in self.remote_networks)

    @cached_property
    def twins(self) -> tuple[Remap, ...]:
        """From each network of lane 0 to that of lane 1. With none, there is only lane 0."""
        if not self.wireguard or self.role.has_node or (self.role.dials and self.no_routes):
            return ()
        kept = [network for network, _ in self.kept_local if network]
        remapped = [network for remap in self.remote_networks for network in remap]
        used = (*self.access_networks, *self.routed_networks, *self.tunnel_networks, *remapped, *kept)
        return twins.derive(self.access_networks, self.transit_networks, used)

    @cached_property
    def twin_networks(self) -> tuple[Network, ...]:
        return tuple(twin for _, twin in self.twins)

    @cached_property
    def kept_local(self) -> tuple[Exemption, ...]:
        """But for the API server, whose address is no flag. Without either flag, nothing is."""
        if self.has_socket or not (self.role.dials and (self.remote_networks or self.keep_local)):
            return ()
        endpoints = (Exemption(host_network(address), port) for address, port in self.tunnel_endpoints)
        return tuple(dict.fromkeys((*remote.ALWAYS_LOCAL, *endpoints, *self.keep_local)))

    @cached_property
    def kept_bits(self) -> int | None:
        """Of an IPv4 target, in its access address."""
        if not (network := self.access_by_family.get(4)):
            return None
        return min(16, 32 - network.prefixlen) if self.host_bits is None else self.host_bits

    @cached_property
    def shared_flags(self) -> dict[str, str]:
        """Those that both ends must share, spelled so that values which mean the same are equal."""

        def in_any_order(items: Iterable[object]) -> str:
            return ",".join(sorted(map(str, items)))

        requirements = self.selector.requirements if self.selector else ()
        return {
            "--node-access-network": in_any_order(self.access_networks),
            "--host-bits": "" if self.kept_bits is None else str(self.kept_bits),
            "--on-clash": self.on_clash,
            "--target-address-types": ",".join(self.target_types),
            "--node-cidr": in_any_order(self.node_cidrs),
            "--exclude-cidr": in_any_order(self.exclude_cidrs),
            "--selector": in_any_order(each.text for each in requirements),
            "--remote-network": in_any_order(map(remote.spell, self.remote_networks)),
        }

    @cached_property
    def shared_settings(self) -> str:
        """As an announcement carries them, which is a stored format. Too many are told by a digest."""
        text = json.dumps({flag: value for flag, value in self.shared_flags.items() if value})
        if len(text) > LONGEST_SETTINGS:
            return json.dumps({"sha256": hashlib.sha256(text.encode()).hexdigest()})
        return text

    def check(self) -> None:
        """Refuse flags that are each valid, but not together."""
        if self.role.serves_a_seed:
            return
        if not self.access_networks:
            raise InputError("--node-access-network is required, such as --node-access-network 10.254.0.0/16")
        for name, networks in (
            ("--node-access-network", self.access_networks),
            ("--member-network", self.member_networks),
            ("--pod-cidr", self.pod_cidrs),
        ):
            if len({network.version for network in networks}) < len(networks):
                raise InputError(f"{name} takes one network for each address family")
            for network in networks:
                if values.is_special(network):
                    raise InputError(f"{name} {network} cannot be routed into a tunnel")
        if (network4 := self.access_by_family.get(4)) and (self.host_bits or 0) > 32 - network4.prefixlen:
            raise InputError(
                f"--host-bits {self.host_bits} does not fit {network4}, which has {32 - network4.prefixlen}"
            )
        if self.role.has_node and not self.wireguard:
            raise InputError("--role node needs --wireguard")
        if self.gateway_image and not (self.role.dials and self.wireguard):
            raise InputError("--install-gateways is for a control plane with --wireguard")
        if self.wireguard:
            self._check_mesh()
        remote.check(self.remote_networks, self.access_networks, self.routes, dials=self.role.dials)

    def _check_mesh(self) -> None:
        for name, given in (("--remote-network", self.remote_networks), ("--keep-local", self.keep_local)):
            if given and self.role.has_node:
                raise InputError(f"{name} is for a control plane and its gateway, not for --role node")
        if self.role.relays and self.endpoint:
            raise InputError("a gateway calls the replicas, and takes no --endpoint")
        named = [
            *(("--node-access-network", network) for network in self.access_networks),
            *(("--cluster-cidr", network) for network in self.cluster_cidrs),
            *(("--member-network", network) for network in self.tunnel_networks),
        ]
        # Transit networks and the access network are held apart in `remote.check`.
        for flag, network in named[len(self.access_networks) :]:
            for remap in self.remote_networks:
                if remote.collides(remap, network):
                    raise InputError(f"{flag} {network} overlaps --remote-network {remap.network}={remap.to}")
        # A `--route` is not among these, since it gives way to an endpoint.
        endpoint = parse_destination(self.endpoint or "")
        for flag, network in (*named, *(("the transit network", each) for each in self.transit_networks)):
            if endpoint and endpoint.address in network:
                raise InputError(
                    f"--endpoint {self.endpoint} lies in {flag} {network}, which is routed into the tunnel"
                )
        # A Lease can claim any address in it.
        for network, (kept, _) in itertools.product(self.tunnel_networks, self.keep_local):
            if kept and overlap(kept, network):
                raise InputError(f"--keep-local {kept} overlaps --member-network {network}; choose another")
        for (one_flag, one), (other_flag, other) in itertools.combinations(named, 2):
            if overlap(one, other):
                raise InputError(f"{one_flag} {one} overlaps {other_flag} {other}")
        for network in self.tunnel_networks:
            if network.num_addresses < 4:
                raise InputError(f"--member-network {network} is too small to hold a member")
        for network in self.pod_cidrs:
            if not is_within(network, self.cluster_cidrs):
                raise InputError(f"--pod-cidr {network} is outside --cluster-cidr")
        if 6 in self.families and 0 < self.mtu < 1280:
            raise InputError(f"--mtu {self.mtu} is below 1280, the least that IPv6 allows")
