"""What `status` says of gateways on a replica, and of replicas on a gateway."""

from collections.abc import Iterator

from kubeletdnat.cli.terminal import Cell, table
from kubeletdnat.doctor.findings import count
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.doctor.members import SeenGateway, SeenReplica
from kubeletdnat.plan.topology import PeerKind

_COLOURS = {"answering": "green", "leaving": "yellow", "silent": "red"}


def document(seen: Inspection) -> dict[str, object]:
    if seen.config.wireguard and seen.config.role.relays:
        return {"replicas": list(map(_replica_document, seen.replicas))}
    why = seen.desired.why_unreached
    if not (seen.gateways or why):
        return {}
    gateways = list(map(_gateway_document, seen.gateways))
    return {"gateways": gateways, "failovers": seen.failovers, "whyUnreached": why and str(why)}


def lines(seen: Inspection) -> Iterator[list[Cell]]:
    if seen.config.wireguard and seen.config.role.relays:
        yield []
        if seen.replicas:
            yield from table("REPLICA POD FOUND FAILOVERS USES", map(_replica_cells, seen.replicas))
        else:
            yield ["No replica has a Lease."]
    if seen.gateways:
        yield from [
            [],
            *table("GATEWAY POD STATE IN-USE ROUND-TRIP LANE", map(_gateway_cells, seen.gateways)),
        ]
        yield [f"{count(seen.failovers, 'failover')} since the sidecar started."]
    for peer in (each.peer for each in seen.gateways if each.peer.disagreement):
        yield [(f"{peer.name} has other flags: ", "yellow"), f"{peer.differences}."]
    for gateway in (each for each in seen.gateways if each.trouble):
        yield [(f"{gateway.peer.holder or gateway.peer.name} has trouble: ", "red"), gateway.trouble]
    for gateway in (each for each in seen.gateways if each.misses):
        yield [
            (f"{gateway.peer.holder or gateway.peer.name} does not get through to ", "red"),
            gateway.misses,
        ]
    if why := seen.desired.why_unreached:
        yield []
        yield [("No gateway reaches this replica: ", "red"), f"{why}."]
    if seen.own_lease and seen.own_lease.is_on_board:
        yield []
        yield [("Our Lease is refused or slow: ", "yellow"), "the board stands in. Doctor says why."]


def _gateway_document(gateway: SeenGateway) -> dict[str, object]:
    return {
        "name": gateway.peer.name,
        "holder": gateway.peer.holder or None,
        "state": gateway.state,
        "inUse": gateway.is_in_use,
        "roundTripSeconds": gateway.round_trip,
        "lanes": gateway.lanes,
        "draining": gateway.is_draining,
        "misses": gateway.misses or None,
        **({"otherFlags": gateway.peer.differences} if gateway.peer.disagreement else {}),
        "trouble": gateway.trouble or None,
    }


def _gateway_cells(gateway: SeenGateway) -> list[Cell]:
    peer, _, state, _, is_in_use, seconds, *_ = gateway
    round_trip = "-" if seconds is None else f"{seconds * 1000:.1f}ms"
    lanes = (",".join(map(str, gateway.lanes)) or "-") + (" (draining)" if gateway.is_draining else "")
    return [
        peer.name,
        peer.holder or "-",
        (state, _COLOURS[state]),
        "yes" if is_in_use else "no",
        round_trip,
        lanes,
    ]


def _replica_document(replica: SeenReplica) -> dict[str, object]:
    return {
        "name": replica.name,
        "holder": replica.lease.holder or None,
        "endpoint": replica.endpoint and str(replica.endpoint),
        "found": replica.is_found,
        "gateway": PeerKind.GATEWAY.value + replica.gateway.name if replica.gateway else None,
        "usesThisGateway": replica.uses_us,
        "failovers": replica.lease.report.failovers,
    }


def _replica_cells(replica: SeenReplica) -> list[Cell]:
    lease, found = replica.lease, ("yes", "green") if replica.is_found else ("no", "red")
    if replica.gateway:
        uses = "this gateway" if replica.uses_us else replica.gateway.holder or replica.gateway.name
    else:
        uses = "one that has gone" if lease.report.gateway else "none"
    return [replica.name, lease.holder or "-", found, str(lease.report.failovers), uses]
