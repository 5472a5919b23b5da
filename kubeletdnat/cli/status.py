"""`kubeletdnat status`."""

import time
from collections.abc import Iterable

from chains.ruleset import Remap
from kubeletdnat.cli import documents, member_tables
from kubeletdnat.cli.terminal import Cell, print_json, print_lines, read_cluster, table
from kubeletdnat.config import Config
from kubeletdnat.doctor import members
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.inspection import Inspection, inspect_all
from kubeletdnat.doctor.node_verdict import NO_GATEWAY, NodeVerdict, judge
from kubeletdnat.plan.topology import Peer
from kubeletdnat.wireguard import wg


def main(config: Config) -> int:
    seen = inspect_all(config, read_cluster(config))
    desired, rows = seen.desired, judge(seen, seen.all_nodes)
    peers = [(peer, seen.peers.get(peer.key)) for peer in seen.all_peers]
    remote = {each: _why_not_remapped(seen, each) for each in config.remote_networks}
    if config.output == "json":
        print_json(
            {
                "role": config.role,
                "backend": seen.backend,
                "interface": {"name": config.interface, "state": seen.network.tunnel_state},
                "nodes": [
                    {
                        **documents.node(row.planned),
                        "programmed": row.is_programmed,
                        "whyNot": row.why_not or None,
                    }
                    for row in rows
                ],
                "peers": [_peer_document(*pair) for pair in peers],
                **member_tables.document(seen),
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
    lines += member_tables.lines(seen)
    if remote:
        cells: list[list[Cell]] = [
            [str(network), str(transit), ("no", "red") if why else ("yes", "green"), why]
            for (network, transit), why in remote.items()
        ]
        lines += [[], *table("REMOTE-NETWORK TRANSIT PROGRAMMED WHY", cells)]
    if desired.frame.exempt:
        lines += [[], [f"Kept local: {', '.join(map(str, desired.frame.exempt))}"]]
    summary = f"{sum(row.works for row in rows)} of {count(len(rows), 'node')} programmed on {seen.backend}"
    print_lines([*lines, [], [f"{summary}; {config.interface} is {seen.network.tunnel_state}."]])
    return 0


def _why_not_remapped(seen: Inspection, remap: Remap) -> str:
    config, routing, gateway = seen.config, seen.desired.routing, seen.gateway_in_use
    if refusal := routing.unusable.get(remap.to) or routing.conflicts.get(remap.to):
        return refusal
    others = {network for each in config.remote_networks for network in each} - {*remap}
    if faults := seen.drift.shared_faults(others):
        return faults[0]
    if gateway and gateway.peer.disagreement and remap in gateway.peer.disagreement.lost:
        return gateway.peer.differences
    return NO_GATEWAY if config.wireguard and config.role.dials and not seen.is_carried(remap.to) else ""


def _listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items)) or "-"


def _node_cells(row: NodeVerdict) -> list[Cell]:
    planned = row.planned
    programmed = (
        ("no", "red") if not row.is_programmed else ("partly", "yellow") if row.why_not else ("yes", "green")
    )
    addresses = planned.addressing.addresses
    shown = _listed(addresses[:4]) + (f",+{len(addresses) - 4}" if len(addresses) > 4 else "")
    ready, port = "yes" if planned.node.ready else "no", str(planned.addressing.port or "-")
    access = _listed(planned.via.values() or planned.access)
    return [planned.node.name, ready, shown, port, access, programmed, row.why_not]


def _age(live: wg.LivePeer | None) -> int | None:
    return max(0, int(time.time()) - live.handshake) if live and live.handshake else None


def _peer_cells(peer: Peer, live: wg.LivePeer | None) -> list[Cell]:
    state = wg.handshake_state(live, time.time()) if live else "not a peer yet"
    age = _age(live)
    handshake = state if age is None else f"{age}s ago", "green" if state == "fresh" else "red"
    endpoint = members.current(peer, live) if live else members.announced(peer)
    return [peer.name, str(endpoint or "-"), _listed(sorted(map(str, peer.allowed))), handshake]


def _peer_document(peer: Peer, live: wg.LivePeer | None) -> dict[str, object]:
    current = str(place) if (place := members.current(peer, live)) else None
    return {**documents.peer(peer), "currentEndpoint": current, "handshakeAgeSeconds": _age(live)}
