"""`kubeletdnat status`."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from chains.addresses import host_network
from chains.ruleset import Remap
from kubeletdnat.cli import documents, member_tables
from kubeletdnat.cli.inspection import inspect
from kubeletdnat.cli.terminal import Cell, print_json, print_lines, table
from kubeletdnat.config import Config
from kubeletdnat.doctor import flows, members
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.nodes import doubts, has_a_way, lacks_pod_cidr
from kubeletdnat.host import sysctls
from kubeletdnat.plan.desired import Desired, NodePlan
from kubeletdnat.plan.topology import Peer
from kubeletdnat.sync.inspection import KernelState
from kubeletdnat.wireguard import wg

_NO_GATEWAY = "no gateway carries it"


class _Row(NamedTuple):
    planned: NodePlan
    is_programmed: bool
    why_not: str
    works: bool


def main(config: Config) -> int:
    desired, status, leases = seen = inspect(config)
    status = flows.without_spare_rules(status, config, leases)
    nodes = [desired.nodes[name] for name in sorted(desired.nodes)]
    rows = [
        _row(node, fault, desired, config, status)
        for node, fault in zip(nodes, status.drift.faults(nodes), strict=True)
    ]
    peers = [
        (peer, status.live_peers.get(peer.key))
        for peer in sorted(desired.peers.values(), key=lambda peer: peer.name)
    ]
    remote = {each: _why_not_remapped(each, desired, config, status) for each in config.remote_networks}
    if config.output == "json":
        print_json(
            {
                "role": config.role,
                "backend": status.backend,
                "interface": {"name": config.interface, "state": status.network.tunnel_state},
                "nodes": [
                    {**documents.node(got), "programmed": is_in, "whyNot": why or None}
                    for got, is_in, why, _ in rows
                ],
                "peers": [_peer_document(*pair) for pair in peers],
                **member_tables.document(seen, config),
                **documents.remote_networks(
                    desired,
                    config,
                    lambda each: {"programmed": not remote[each], "whyNot": remote[each] or None},
                ),
            }
        )
        return 0
    lines = table("NODE READY ADDRESSES PORT ACCESS PROGRAMMED WHY", map(_node_cells, rows))
    if peers:
        lines += [[], *table("PEER ENDPOINT ALLOWED-IPS HANDSHAKE", (_peer_cells(*pair) for pair in peers))]
    lines += member_tables.lines(seen, config)
    if remote:
        cells: list[list[Cell]] = [
            [str(network), str(transit), ("no", "red") if why else ("yes", "green"), why]
            for (network, transit), why in remote.items()
        ]
        lines += [[], *table("REMOTE-NETWORK TRANSIT PROGRAMMED WHY", cells)]
    if desired.frame.exempt:
        lines += [[], [f"Kept local: {', '.join(map(str, desired.frame.exempt))}"]]
    summary = f"{sum(row.works for row in rows)} of {count(len(rows), 'node')} programmed on {status.backend}"
    print_lines([*lines, [], [f"{summary}; {config.interface} is {status.network.tunnel_state}."]])
    return 0


def _row(planned: NodePlan, fault: str, desired: Desired, config: Config, status: KernelState) -> _Row:
    is_relayed = (planned.transit or not planned.peer) and (desired.has_gateway or desired.expects_gateways)
    if is_relayed and config.role.dials and not fault:
        is_carried = all(members.is_carried(host_network(to), status) for to in planned.via.values())
        fault = "" if is_carried else _NO_GATEWAY
    needs_peer = config.wireguard and planned.node.name != config.node_name and not is_relayed
    if needs_peer and not (planned.peer or planned.problems):
        fault = "it has no agent, and is left to the gateways"
    has_rules = planned.translations or (planned.transit and not config.role.dials)
    is_programmed = bool(planned.peer if needs_peer else has_rules) and not fault
    is_bare = lacks_pod_cidr(planned, desired, config)
    problems = map(str, planned.problems + doubts(planned, config))
    why_not = "; ".join(filter(None, [*problems, "it has no pod CIDR" if is_bare else "", fault]))
    return _Row(planned, is_programmed, why_not, is_programmed and has_a_way(planned) and not is_bare)


def _why_not_remapped(remap: Remap, desired: Desired, config: Config, status: KernelState) -> str:
    """A lost rule that serves another remote network does this one no harm."""
    drift, routing = status.drift, desired.routing
    others = {network for each in config.remote_networks for network in each} - {*remap}
    reasons = [
        {**routing.conflicts, **routing.unusable}.get(remap.to),
        *(f"the kernel lacks `{rule}`" for rule in drift.rules.missing if rule.network not in others),
        *(f"somebody has added `{rule}`" for rule in drift.rules.surplus),
        *(f"{sysctls.dotted(name)} is 0" for name in drift.forwarding),
        *(
            each.differences
            for each in status.gateways.known
            if each.key == status.gateways.in_use and each.disagreement and remap in each.disagreement.lost
        ),
        _NO_GATEWAY
        if config.wireguard and config.role.dials and not members.is_carried(remap.to, status)
        else "",
    ]
    return next(filter(None, reasons), "")


def _listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items)) or "-"


def _node_cells(row: _Row) -> list[Cell]:
    planned = row.planned
    programmed = (
        ("no", "red") if not row.is_programmed else ("partly", "yellow") if row.why_not else ("yes", "green")
    )
    addresses = planned.addressing.addresses
    shown = _listed(addresses[:4]) + (f",+{len(addresses) - 4}" if len(addresses) > 4 else "")
    ready = "yes" if planned.node.ready else "no"
    return [
        planned.node.name,
        ready,
        shown,
        str(planned.addressing.port or "-"),
        _listed(planned.via.values() or planned.access),
        programmed,
        row.why_not,
    ]


def _age(live: wg.LivePeer | None) -> int | None:
    return max(0, int(time.time()) - live.handshake) if live and live.handshake else None


def _peer_cells(peer: Peer, live: wg.LivePeer | None) -> list[Cell]:
    state = wg.handshake_state(live, time.time()) if live else "not a peer yet"
    handshake = (
        state if _age(live) is None else f"{_age(live)}s ago",
        "green" if state == "fresh" else "red",
    )
    endpoint = members.current(peer, live) if live else members.announced(peer)
    return [peer.name, str(endpoint or "-"), _listed(sorted(map(str, peer.allowed))), handshake]


def _peer_document(peer: Peer, live: wg.LivePeer | None) -> dict[str, object]:
    current = str(place) if (place := members.current(peer, live)) else None
    return {**documents.peer(peer), "currentEndpoint": current, "handshakeAgeSeconds": _age(live)}
