"""What `status` says of gateways on a replica, and of replicas on a gateway."""

from kubeletdnat.cli.inspection import Inspection
from kubeletdnat.cli.terminal import Cell, table
from kubeletdnat.config import Config
from kubeletdnat.doctor import members
from kubeletdnat.doctor.findings import count
from kubeletdnat.plan.topology import GATEWAY_PREFIX

_COLOURS = {"answering": "green", "leaving": "yellow", "silent": "red"}


def document(seen: Inspection, config: Config) -> dict[str, object]:
    desired, status, leases = seen
    gateways = status.gateways
    if config.wireguard and config.role.relays:
        return {
            "replicas": [
                {
                    "name": replica.name,
                    "holder": replica.lease.holder or None,
                    "endpoint": replica.endpoint and str(replica.endpoint),
                    "found": replica.is_found,
                    "gateway": _used_by(replica, leases)[0] or None,
                    "usesThisGateway": _uses_us(replica, leases),
                    "failovers": replica.lease.report.failovers,
                }
                for replica in members.replicas(desired, status)
            ]
        }
    if not (gateways.known or status.why_unreached):
        return {}
    return {
        "gateways": [
            {
                "name": gateway.name,
                "holder": gateway.holder or None,
                "state": gateways.state(gateway),
                "inUse": gateway.key == gateways.in_use,
                "roundTripSeconds": status.round_trips.get(gateway.key),
                **({"otherFlags": gateway.differences} if gateway.disagreement else {}),
                "trouble": leases.trouble_of(gateway) or None,
            }
            for gateway in gateways.known
        ],
        "failovers": leases.failovers,
        "whyUnreached": status.why_unreached and str(status.why_unreached),
    }


def lines(seen: Inspection, config: Config) -> list[list[Cell]]:
    found = _replicas(seen) if config.wireguard and config.role.relays else _gateways(seen)
    if seen.leases.own and seen.leases.own.is_on_board:
        found += [[], [("Our Lease is refused or slow: ", "yellow"), "the board stands in. Doctor says why."]]
    return found


def _gateways(seen: Inspection) -> list[list[Cell]]:
    _, status, leases = seen
    gateways = status.gateways
    rows: list[list[Cell]] = [
        [
            gateway.name,
            gateway.holder or "-",
            (state, _COLOURS[state]),
            "yes" if gateway.key == gateways.in_use else "no",
            "-" if seconds is None else f"{seconds * 1000:.1f}ms",
        ]
        for gateway in gateways.known
        for state, seconds in [(gateways.state(gateway), status.round_trips.get(gateway.key))]
    ]
    found: list[list[Cell]] = []
    if rows:
        found += [[], *table("GATEWAY POD STATE IN-USE ROUND-TRIP", rows)]
        found.append([f"{count(leases.failovers, 'failover')} since the sidecar started."])
    for gateway in (each for each in gateways.known if each.disagreement):
        found.append([(f"{gateway.name} has other flags: ", "yellow"), f"{gateway.differences}."])
    for gateway in gateways.known:
        if trouble := leases.trouble_of(gateway):
            found.append([(f"{gateway.holder or gateway.name} has trouble: ", "red"), trouble])
    if status.why_unreached:
        found += [[], [("No gateway reaches this replica: ", "red"), f"{status.why_unreached}."]]
    return found


def _replicas(seen: Inspection) -> list[list[Cell]]:
    desired, status, leases = seen
    rows: list[list[Cell]] = [
        [
            replica.name,
            replica.lease.holder or "-",
            ("yes", "green") if replica.is_found else ("no", "red"),
            str(replica.lease.report.failovers),
            "this gateway" if _uses_us(replica, leases) else _used_by(replica, leases)[1],
        ]
        for replica in members.replicas(desired, status)
    ]
    return [[], *(table("REPLICA POD FOUND FAILOVERS USES", rows) if rows else [["No replica has a Lease."]])]


def _uses_us(replica: members.Replica, leases: members.Leases) -> bool:
    return bool(leases.own and replica.lease.report.gateway == leases.own.announcement.key)


def _used_by(replica: members.Replica, leases: members.Leases) -> tuple[str, str]:
    """The gateway's name as a peer, and for a reader."""
    key = replica.lease.report.gateway
    if not (key and (lease := leases.gateways.get(key))):
        return "", "one that has gone" if key else "none"
    return GATEWAY_PREFIX + lease.name, lease.holder or lease.name
