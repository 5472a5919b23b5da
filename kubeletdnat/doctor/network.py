"""Is the tunnel there, and does the kernel forward?"""

import socket

from kubeletdnat.doctor import pods
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, ok, warning
from kubeletdnat.host import sysctls
from kubeletdnat.plan.network import Link
from kubeletdnat.sync.outcomes import Step
from kubeletdnat.wireguard import wireguard_go

_MOST_LINKS_READ = 50


def check_interface(evidence: Evidence) -> Finding:
    config, link = evidence.config, evidence.tunnel
    name = config.interface
    remedy = RESTORE if config.wireguard else "The VPN is not connected. Read the log of the VPN's container."
    if link is None:
        if not config.wireguard and (tunnels := _tunnels(evidence)):
            remedy = (
                f"If the tunnel is {tunnels[0]}, start the sidecar with --vpn-interface {tunnels[0]}. "
                "Otherwise read the log of the VPN's container."
            )
        return broken(f"there is no interface {name}", remedy)
    if not (link.is_up and link.has_carrier):
        return broken(f"{name} {'has no carrier' if link.is_up else 'is down'}", remedy)
    if faults := evidence.knows_nodes and evidence.drift_in(Step.LINK).link:
        return broken(f"{name} is not as it should be; to do: {', '.join(faults)}", remedy)
    addresses = sorted(evidence.netlink.addresses(link), key=str)
    sent_to = [to for _, _, to in evidence.translations] + [to for _, to, _ in evidence.crossings]
    needed = {to.version for to in sent_to} if evidence.config.role.dials else set()
    if lacking := needed - {address.version for address in addresses}:
        family = f"IPv{min(lacking)}"
        remedy = (
            RESTORE if config.wireguard else f"Have the VPN's server give this client an {family} address."
        )
        return broken(f"{name} has no {family} address for answers to come back to", remedy)
    state = f"{name} is up with MTU {link.mtu}" + "".join(f", {address}" for address in addresses)
    return _name_wireguard(evidence, link, state) if config.wireguard else ok(state)


def _name_wireguard(evidence: Evidence, link: Link, state: str) -> Finding:
    if link.kind == "wireguard":
        return ok(f"{state}, on the kernel's WireGuard")
    if link.has_offloads:
        peers = evidence.peers.values()
        families = {peer.endpoint.address.version for peer in peers if peer.endpoint}
        if len(families) > 1 and wireguard_go.confuses_families():
            return broken(
                f"{state}, on a wireguard-go that loses packets to IPv6 peers while it has IPv4 peers too",
                "Use a kernel with WireGuard, or our image. Or give all members endpoints of one family.",
            )
        return ok(f"{state}, on wireguard-go")
    return warning(
        f"{state}, on an old wireguard-go, which takes one packet at a time and is several times slower",
        "Use a kernel with WireGuard, or our image. Or install wireguard-go 0.0.20231211 or newer, "
        "and end the one that runs.",
    )


def check_forwarding(evidence: Evidence) -> Finding:
    if off := evidence.drift_in(Step.FORWARDING).forwarding:
        where = (
            f" where /proc/sys is writable. Otherwise {sysctls.remedy(off[0])}" if "ipv6" in off[0] else ""
        )
        remedy = f"A running sidecar turns it on{where}."
        return broken(f"forwarding is off: {sysctls.dotted(off[0])} is 0", remedy)
    # IPv4 is forwarded only if the interface that it arrives by has its own switch on.
    sent_to = [to for _, _, to in evidence.followed] + [to for _, to, _ in evidence.crossings]
    ways = (evidence.netlink.way_to(to) for to in sent_to if evidence.config.role.relays)
    links = {way.link for way in ways if way} | {route.link for route in pods.local_routes(evidence)[:200]}
    for name in sorted(filter(None, map(evidence.name_of, links))):
        if 4 in evidence.config.families and (off := sysctls.switched_off([f"ipv4/conf/{name}/forwarding"])):
            setting = sysctls.dotted(off[0])
            return broken(
                f"forwarding is off: {setting} is 0", f"Set {setting}=1, and find what turns it off."
            )
    return ok("on")


def _tunnels(evidence: Evidence) -> list[str]:
    """A host may have thousands of links, so those named like a tunnel are read first."""
    names = sorted((name for _, name in socket.if_nameindex()), key=lambda name: not is_named_as_tunnel(name))
    links = map(evidence.netlink.link, names[:_MOST_LINKS_READ])
    return [link.name for link in links if link and link.kind in ("tun", "wireguard")]


def is_named_as_tunnel(name: str) -> bool:
    return any(word in name for word in ("tun", "tap", "vpn", "wg"))
