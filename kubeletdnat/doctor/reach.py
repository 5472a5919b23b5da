"""Does the far side answer, and by the right way?"""

import time

from chains.addresses import Network
from kubeletdnat.doctor import black_hole, far_end, members
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, sample, skipped, warning
from kubeletdnat.observe.dial import Verdict, dial
from kubeletdnat.plan.calls import Call, calls_to
from kubeletdnat.plan.gateways import lanes
from kubeletdnat.plan.longest_prefix import Prefixes
from kubeletdnat.plan.topology import Peer, PeerKind
from kubeletdnat.plan.unreached import NO_AFFINITY
from kubeletdnat.wireguard.wg import LivePeer

WRONG_PATH = (
    "The connection took the wrong path, so an answer proves nothing. "
    "Look for policy routing with `ip rule`, and at other programs' NAT rules."
)
_MOST_DIALLED = 20
_MOST_ADDRESSES = 2  # in each family: the API server may prefer the internal one or the external


def check_peers(evidence: Evidence) -> Finding:
    config, now = evidence.config, time.time()
    peers = [got.peer for got in evidence.expected_up if got.peer]
    is_about_us = config.role.has_node and evidence.asked_for in (None, config.node_name)
    planes = [peer for peer in evidence.all_peers if is_about_us and peer.kind == PeerKind.REPLICA]
    if not (peers or planes):
        return skipped("there is no peer to look for")
    # One control plane is enough: after a rollout, the old ones stay peers until their Leases expire.
    heard = list(filter(evidence.hears, planes))
    peers, live = (heard or planes) + peers, evidence.live_peers
    if found := misconfigured(evidence, peers):
        return found
    if silent := [_silence(peer, live[peer.key], now) for peer in peers if not evidence.hears(peer)]:
        return broken(
            first_of(silent),
            "Check that its agent runs, and that UDP reaches that endpoint or ours. "
            "If both sides are behind NAT, one needs a forwarded port and --endpoint."
            + affinity_hint(evidence),
        )
    oldest = now - min(live[peer.key].handshake for peer in peers)
    detail = f"{count(len(peers), 'peer')}; the oldest handshake was {max(0, oldest):.0f} s ago"
    return (_passed_over(evidence, detail) if heard else None) or ok(detail)


def _silence(peer: Peer, live: LivePeer, now: float) -> str:
    since = f"for {now - live.handshake:.0f} s" if live.handshake else "ever"
    return (
        f"no handshake with {peer.name} {since}; its endpoint is {members.current(peer, live) or 'unknown'}"
    )


def _passed_over(evidence: Evidence, detail: str) -> Finding | None:
    """A node cannot tell such a replica from one that has gone. But a rollout leaves only older ones."""
    replicas = evidence.replicas
    found = [replica for replica in replicas if replica.is_found]
    endpoints = {replica.endpoint for replica in found if replica.peer and replica.peer.balancers}
    if not (missed := [each for each in replicas if not each.is_found and each.endpoint in endpoints]):
        return None
    newest = max(missed, key=lambda replica: replica.lease.created)
    detail += f"; {newest} has gone, or the balancer at {newest.endpoint} has client-address affinity"
    if any(replica.lease.created > newest.lease.created for replica in found):
        return ok(detail)
    return warning(detail, f"If that pod runs, {NO_AFFINITY}.")


def affinity_hint(evidence: Evidence) -> str:
    """If other replicas announce this one's endpoint too."""
    endpoint = evidence.own_lease.announcement.endpoint if evidence.own_lease else ""
    if endpoint and sum(each.lease.announcement.endpoint == endpoint for each in evidence.replicas) > 1:
        return f" If it finds only other replicas behind {endpoint[:60]}, {NO_AFFINITY}."
    return ""


def misconfigured(evidence: Evidence, peers: list[Peer]) -> Finding | None:
    """Whether the interface has these peers, and leads their allowed IPs to them."""
    planned, live = evidence.desired.peers, evidence.live_peers
    for peer in peers:
        if peer.key not in live:
            return broken(f"{peer.name} is not a peer of {evidence.config.interface}", RESTORE)
        if lacking := peer.allowed - live[peer.key].allowed:
            return broken(f"the peer {peer.name} lacks the allowed IPs {min(map(str, lacking))}", RESTORE)
    # WireGuard sends a packet to the peer with the longest prefix, and takes answers from no other.
    owners = Prefixes({prefix: peer.name for peer in planned.values() for prefix in peer.allowed})
    # A gateway keeps its lane until the sidecar moves that.
    held = dict.fromkeys(evidence.found.holders, frozenset[Network]().union(*lanes(evidence.config)))
    stolen = [
        f"{planned[key].name if key in planned else 'an unknown peer'} is allowed {prefix}, "
        f"which belongs to {owner}"
        for key, found in live.items()
        for prefix in found.allowed.difference(held.get(key, ()))
        if key not in planned or prefix not in planned[key].allowed
        if (owner := owners.holding(prefix))
    ]
    return broken(first_of(stolen), RESTORE) if stolen else None


def check_connect(evidence: Evidence) -> Finding:
    candidates = [
        calls for got in evidence.expected_up if (calls := calls_to(got, evidence.config, _MOST_ADDRESSES))
    ]
    if not candidates:
        return skipped("there is no node to connect to")
    chosen = sample(candidates, _MOST_DIALLED)
    calls = [call for calls in chosen for call in calls]
    if evidence.asked_for:  # perhaps by an address that is not among those
        asked = (call._replace(node=evidence.asked_for) for call in evidence.subject.calls)
        calls = list(dict.fromkeys([*asked, *calls]))
    if not any(evidence.netlink.way_to(call.sent_to) for call in calls):
        return skipped("needs a route")  # an earlier step says so, and a connect would only hang
    # The socket tells that a connect worked. Our own tells how it went on.
    calls = list(dict.fromkeys([*calls, *(call.direct for call in calls)]))
    results = list(dial(calls, evidence.conntrack))
    if failed := [(call, result) for call, result in results if not result.is_reached]:
        call, result = failed[0]
        return broken(
            first_of([f"{call.node}: {result.detail}" for call, result in failed]),
            _remedy(evidence, call, result.verdict, others_answer=len(failed) < len(results)),
        )
    if found := black_hole.check(evidence, calls):
        return found
    if evidence.asked_for:
        return ok("; ".join(result.detail for _, result in results))
    tried = "" if len(chosen) == len(candidates) else f", a sample of {len(candidates)}"
    return ok(f"reached {count(len(chosen), 'Ready node')}{tried}")


def _remedy(evidence: Evidence, call: Call, verdict: Verdict, *, others_answer: bool) -> str:
    port = call.destination.port
    if verdict == Verdict.WRONG_PATH:
        return WRONG_PATH
    is_relayed = evidence.desired.expects_gateways and evidence.goes_by_gateway(call.sent_to)
    if verdict == Verdict.REFUSED:
        return (
            f"Check that the kubelet on {call.node} runs and listens on port {port}. "
            "If it does, a firewall on the way rejects the connection."
        ) + (f" {far_end.account(evidence, call.node)}" if is_relayed else "")
    if not call.through:
        return f"Check that {call.node} is up, and that its firewall lets port {port} in from this host."
    if evidence.config.wireguard and not is_relayed:
        there = far_end.by_hand(call.node, f"in the agent on {call.node}")
        return f"Check that node's firewall, and run {there}."
    there = far_end.account(evidence, call.node)
    if others_answer:
        return f"Other connections cross the tunnel. Check that {call.node} is up. {there}"
    if evidence.config.wireguard:
        return there
    return f"Nothing comes back from the tunnel. Check that the VPN is connected. {there}"
