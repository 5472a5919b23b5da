"""The parts of the desired state that follow from the flags, and not from the Nodes."""

from collections.abc import Iterable, Sequence

from chains.addresses import Destination, Network, host_network, is_within
from chains.ruleset import (
    FIRST_EPHEMERAL_PORT,
    Balancer,
    Exemption,
    Frame,
    NodeFrame,
    OutboundFrame,
    RelayFrame,
    Remap,
    RouterFrame,
    Seal,
)
from kubeletdnat.config import Config
from kubeletdnat.plan.gateways import Lane
from kubeletdnat.plan.seed import INITIATION

# Every IPv6 path carries this much, and nearly every tunnel.
_SAFE_MTU = 1280
# What WireGuard adds over IPv6, which any peer may use. Before that it pads a packet to whole blocks.
WIREGUARD_OVERHEAD, _WIREGUARD_BLOCK = 80, 16
# These stand for flows to a balancer, and never leave this host. They lie above the usual ephemeral ports.
# Balancers take these ranges in turn. Only those at one address need different ones.
FLOW_PORTS = [range(first, first + 1024) for first in range(61000, 65096, 1024)]


def frame(
    config: Config,
    api: Iterable[Destination] = (),
    balancers: Sequence[Destination] = (),
    refused_networks: tuple[Network, ...] = (),
    first_own_port: int = FIRST_EPHEMERAL_PORT,
    lane: Lane = Lane.ZERO,
) -> Frame:
    """`api` is where we reach the API server. This host dials from `first_own_port` and above."""
    place, path_mtu = (config.chain_name, config.interface, config.families), _mtu_inside(config)
    if config.role.serves_a_seed:
        return RouterFrame(*place, port=config.listen_port, admission=INITIATION)
    remote, twins = list(remaps(config, Lane.ZERO)), dict(config.twins)
    twinned = list(remaps(config, Lane.ONE)) if twins else []
    flows = tuple(
        Balancer(end, FLOW_PORTS[n % len(FLOW_PORTS)], config.listen_port) for n, end in enumerate(balancers)
    )
    if config.role.has_node:
        # Peers accept only pod and access addresses from a node, so all else must pass for the latter.
        return NodeFrame(*place, path_mtu=path_mtu, pod_networks=config.cluster_cidrs, balancers=flows)
    if config.role.relays:
        return RelayFrame(
            *place,
            path_mtu=path_mtu,
            guarded=(*config.access_networks, *(twins[each] for each in config.access_networks if twins)),
            relayed=config.routed_networks,
            # It maps back what the control plane has mapped.
            remapped=tuple(Remap(transit, network) for network, transit in remote + twinned),
            is_strict=config.wireguard,
            balancers=flows,
        )
    # WireGuard itself lets no other family in.
    seal = Seal.CARRIED if config.wireguard else Seal.BOTH if config.seal else None
    if config.has_socket:
        return OutboundFrame(*place, path_mtu=path_mtu, seal=seal)
    remapped = [network for network, _ in remote]
    lifelines = [
        Exemption(host_network(address), port)
        for address, port in sorted(api, key=Destination.sort_key)
        if any(address in network for network in remapped)
    ]
    routed = [each for each in config.routed_networks + config.tunnel_networks if is_within(each, remapped)]
    return OutboundFrame(
        *place,
        path_mtu=path_mtu,
        remapped=tuple(twinned if lane == Lane.ONE else remote),
        confined=(*(transit for _, transit in remote), *config.twin_networks),
        exempt=tuple(dict.fromkeys((*lifelines, *config.kept_local))) if remote else (),
        routed=tuple(each for each in dict.fromkeys(routed) if each not in refused_networks),
        tried=tuple(each for each in config.access_networks if twins and is_within(each, remapped)),
        refuses=config.refuses,
        refused_networks=refused_networks,
        seal=seal,
        # Never fewer than the usual ones: a stream may be older than the setting.
        own_ports=range(min(first_own_port, FIRST_EPHEMERAL_PORT), 65536),
    )


def remaps(config: Config, lane: Lane) -> tuple[Remap, ...]:
    """From each remote network onto that lane, the narrowest first."""
    remote = sorted(config.remote_networks, key=lambda each: (-each.network.prefixlen, str(each.network)))
    twins = dict(config.twins) if lane == Lane.ONE else {}
    return tuple(Remap(network, twins.get(transit, transit)) for network, transit in remote)


def _mtu_inside(config: Config) -> int:
    """Of the tunnel, for the clamp. Whoever gives --mtu knows the path between the peers."""
    clamps_unasked = config.role.relays or (config.wireguard and not config.mtu)
    path = (_SAFE_MTU if clamps_unasked else 0) if config.path_mtu is None else config.path_mtu
    if path and config.wireguard:
        return (path - WIREGUARD_OVERHEAD) // _WIREGUARD_BLOCK * _WIREGUARD_BLOCK
    return path


def sysctls(config: Config, called_in: Iterable[int] = ()) -> tuple[str, ...]:
    """What arrives by the tunnel is forwarded. So are a router's flows, in each family of a caller."""
    names = {4: ["ipv4/ip_forward"], 6: ["ipv6/conf/all/forwarding"]}
    if config.role.serves_a_seed:
        return tuple(name for family in sorted({4, *called_in}) for name in names[family])
    names[4].append(f"ipv4/conf/{config.interface}/forwarding")
    return () if config.role.dials else tuple(name for family in config.families for name in names[family])
