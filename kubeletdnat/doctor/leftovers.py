"""What a run with other flags has left behind."""

from collections.abc import Iterator

from chains.addresses import is_within
from chains.foreign.walk import Action, BaseChain
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, and_more, broken, warning
from kubeletdnat.doctor.network import is_named_as_tunnel
from kubeletdnat.plan.routes import PROTOCOL


def stale_routes(evidence: Evidence) -> Finding | None:
    """Broken if one takes traffic that has another way to go."""
    tunnel, networks = evidence.tunnel and evidence.tunnel.number, evidence.networks
    # A remote network that no other route covers has one of ours.
    remote = {network for network, _ in evidence.config.remote_networks}
    wanted = [route for route in evidence.desired.routing.routes if route.network in remote]
    ours = [route for route in evidence.routes if route.protocol == PROTOCOL and route not in wanted]
    dialled = {key.address for key in evidence.desired.translations}
    has_default = {
        route.network.version for route in evidence.routes if route.link and not route.network.prefixlen
    }
    capturing, idle = [], []
    for route in ours:
        network = route.network
        # A node's address gets a route of its own where no other covers it.
        is_host = evidence.config.role.dials and network.prefixlen == network.max_prefixlen
        is_harmless = is_host and network.version not in has_default
        is_to_a_node = is_host and network.network_address in dialled if evidence.knows_nodes else is_harmless
        if not (is_to_a_node or is_harmless or is_within(network, networks)):
            capturing.append(route)
        elif (
            evidence.config.no_routes
            or route.link not in (None, tunnel)
            or not (is_to_a_node or network in networks)
        ):
            idle.append(route)
    if not (stale := capturing or idle):
        return None
    first = min(stale, key=lambda route: route.metric)
    more = len({route.network for route in stale}) - 1
    way = (
        f"{first.network} dev {evidence.name_of(first.link)}"
        if first.link
        else f"unreachable {first.network}"
    )
    detail = f"these flags do not ask for our route `{way}`{and_more(more)}"
    remedy = (
        "If the sidecar runs with these flags, delete it with "
        f"`ip -{first.network.version} route flush {first.network} proto {PROTOCOL}`."
    )
    return broken(detail, remedy) if capturing else warning(detail, remedy)


def rules(evidence: Evidence, chains: list[BaseChain]) -> list[str]:
    """Rules with our shape under another name. Nothing proves them ours, so the sidecar leaves them."""
    found = [
        text
        for chain in chains
        if chain.is_nat and chain.tool != "nftables" and chain.hook in ("output", "prerouting", "postrouting")
        for text in _rules_in(evidence, chain)
    ]
    return list(dict.fromkeys(found))


def _rules_in(evidence: Evidence, chain: BaseChain) -> Iterator[str]:
    config = evidence.config
    for rule in chain.rules_of(chain.name):
        if (name := rule.masquerades_all_into) and config.role.dials:
            link = evidence.netlink.link(name)
            may_be_a_tunnel = not link or link.kind in ("tun", "wireguard") or is_named_as_tunnel(name)
            if name != config.interface and may_be_a_tunnel:
                yield f"`{rule.text}`"
        elif rule.action == Action.JUMP:
            targets = (inner.sends_to for inner in chain.rules_of(rule.target))
            is_into_access = any(to in network for to in targets if to for network in config.access_networks)
            if is_into_access or rule.target.startswith("KDNAT-"):
                yield f"the chain {rule.target} (`{rule.text}`)"
