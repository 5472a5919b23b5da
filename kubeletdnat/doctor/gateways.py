"""Have the gateways and the replicas found each other?"""

from chains.addresses import is_within
from kubeletdnat.doctor import far_end, members, reach
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, first_of, ok, skipped, warning
from kubeletdnat.doctor.members import Replica, named
from kubeletdnat.plan.gateways import GatewayPeer
from kubeletdnat.plan.problems import Reason
from kubeletdnat.plan.topology import GATEWAY_PREFIX
from kubeletdnat.plan.unreached import NO_AFFINITY

_ANNOUNCE = "The sidecar writes one by itself: check that it runs with these flags, and read its log."
_NO_NODE = "there is no node for a gateway to run on"
_SAME_FLAGS = "Give every member the same --member-network. Delete a Lease that nobody renews."


def check_gateways(evidence: Evidence) -> Finding:
    """On a replica."""
    if not evidence.leases.are_listed:
        return skipped("needs the Leases")
    found = _without_a_way(evidence)
    if found and found.state == State.BROKEN and not _needs_a_gateway(evidence):
        return Finding(State.WARNING, f"{found.detail}; these connections need none", found.remedy)
    return found or _with_other_flags(evidence, _describe(evidence))


def _with_other_flags(evidence: Evidence, described: Finding) -> Finding:
    gateways = evidence.status.gateways
    if not (unlike := [each for each in gateways.known if each.disagreement]):
        return described
    first = min(unlike, key=lambda each: each.key != gateways.in_use)
    detail = f"{_name(first)} has other flags: {first.differences}"
    remedy = "Give both ends of the tunnel the same value."
    cut_off = [
        planned.node.name
        for planned in evidence.nodes
        if any(problem.reason == Reason.SETTINGS_DIFFER for problem in planned.problems)
    ]
    if first.key == gateways.in_use and first.disagreement and not evidence.asked_for:
        cut_off += sorted(map(str, first.disagreement.misread))
    if cut_off:
        return broken(f"{detail}; so nothing is sent to {first_of(cut_off)}", remedy)
    return warning(f"{detail}; {described.detail}", f"{remedy} {described.remedy}".strip())


def _needs_a_gateway(evidence: Evidence) -> bool:
    config = evidence.config
    calls = [target.call for target in evidence.subject.targets if target.call]
    return (
        any(planned.transit or not planned.peer for planned in evidence.expected_up)
        or any(evidence.goes_by_gateway(call.sent_to) for call in calls)
        or (evidence.subject.question is None and bool(config.remote_networks or config.routes))
    )


def _without_a_way(evidence: Evidence) -> Finding | None:
    desired, live = evidence.desired, evidence.live_peers
    gateways = evidence.status.gateways
    known = {gateway.key: gateway for gateway in gateways.known}
    if not known:
        if unusable := _problems(evidence, GATEWAY_PREFIX):
            return broken(f"no gateway can be used: {first_of(unusable)}", _SAME_FLAGS)
        if not (why := desired.why_unreached):
            return skipped(_NO_NODE)
        return broken(why.detail, _sentence(why.remedy))
    if not evidence.leases.own:
        return broken("this replica has no Lease, so no gateway knows of it", _ANNOUNCE)
    if not (in_use := known.get(gateways.in_use or "")):
        return broken(f"no gateway that has a Lease is in use on {evidence.config.interface}", RESTORE)
    # The plan may be about to move these to another gateway.
    chosen, own = desired.peers[desired.gateways.in_use or in_use.key], evidence.config.tunnel_networks
    wanted = desired.peers[in_use.key].allowed | {net for net in chosen.allowed if not is_within(net, own)}
    if lacking := wanted - live[in_use.key].allowed:
        return broken(f"{_name(in_use)} lacks the allowed IPs {min(map(str, lacking))}", RESTORE)
    if stolen := reach.stolen(evidence):
        return broken(first_of(stolen), RESTORE)
    if in_use.key in gateways.health.answering:
        return None
    if spare := [known[key] for key in sorted(gateways.health.answering)]:
        return broken(f"{_name(in_use)} is in use and silent, while {_name(spare[0])} answers", RESTORE)
    was_found = any(live[key].handshake for key in known if key in live)
    what = "no gateway answers any more" if was_found else "no gateway has found this replica"
    if not (why := desired.why_unreached):
        return skipped(_NO_NODE)
    told = "".join(far_end.announced(evidence, gateway) for gateway in gateways.known[:2])
    return broken(f"{what}; the likely cause: {why.detail}", told + _sentence(why.remedy))


def _describe(evidence: Evidence) -> Finding:
    status, gateways = evidence.status, evidence.status.gateways

    def told(gateway: GatewayPeer) -> str:
        seconds, state = status.round_trips.get(gateway.key), gateways.state(gateway)
        answer = "is silent" if seconds is None else f"answers in {seconds * 1000:.1f} ms"
        use = "is in use" if gateway.key == gateways.in_use else "stands by"
        return f"{_name(gateway)} {'is leaving' if state == 'leaving' else use} and {answer}"

    ordered = sorted(
        gateways.known, key=lambda each: (each.key != gateways.in_use, each.key in gateways.health.answering)
    )
    more = [f"{len(ordered) - 4} more"] * (len(ordered) > 4)
    detail = "; ".join([*map(told, ordered[:4]), *more, count(evidence.leases.failovers, "failover")])
    if silent := [each for each in ordered if each.key not in gateways.health.answering]:
        remedy = far_end.announced(evidence, silent[0])
        remedy += f"Run doctor in {_name(silent[0])}. If that pod has gone, its Lease expires by itself."
        if endpoint := members.shared_endpoint(evidence.desired, evidence.leases):
            remedy += f" If it finds only other replicas behind {endpoint}, {NO_AFFINITY}."
        return warning(detail, remedy)
    for gateway in ordered:
        if trouble := evidence.leases.trouble_of(gateway):
            return warning(f'{detail}; {_name(gateway)} has trouble: "{trouble}"', "Mend what it names.")
    if ordered[0].is_leaving:
        return warning(detail, "The sidecar moves as soon as a gateway that stays answers. Start one.")
    if unusable := _problems(evidence, GATEWAY_PREFIX):
        return warning(f"{detail}; {first_of(unusable)}", _SAME_FLAGS)
    return ok(detail)


def check_replicas(evidence: Evidence) -> Finding:
    """On a gateway."""
    own, live = evidence.leases.own, evidence.live_peers
    if not evidence.leases.are_listed:
        return skipped("needs the Leases")
    if not own:
        return broken("this gateway has no Lease, so no replica accepts it", _ANNOUNCE)
    if not (replicas := members.replicas(evidence.desired, evidence.status)):
        return warning(
            f"no replica has a Lease in the namespace {evidence.config.member_namespace}",
            "Give the control plane's sidecar --wireguard, --endpoint and the same --member-namespace.",
        )
    found = [replica for replica in replicas if replica.is_found]
    for peer in filter(None, (replica.peer for replica in found)):
        if lacking := peer.allowed - live[peer.key].allowed:
            return broken(f"the peer {peer.name} lacks the allowed IPs {min(map(str, lacking))}", RESTORE)
    if stolen := reach.stolen(evidence):
        return broken(first_of(stolen), RESTORE)
    # A rollout leaves Leases behind. Those name the gateway that they last used.
    missed = [each for each in replicas if not (each.is_found or (found and each.lease.report.gateway))]
    if missed:
        cause, remedy = _why_missed(evidence, missed[0], found)
        return broken(f"has not found {first_of(list(map(str, missed)))}: {cause}", remedy)
    users = sum(replica.lease.report.gateway == own.announcement.key for replica in found)
    detail = f"found {count(len(found), 'replica')}, with this gateway in use by {users}"
    if gone := [str(replica) for replica in replicas if not replica.is_found]:
        detail += f"; {first_of(gone)} has used a gateway, and may have gone"
    if own.report.is_leaving:
        return warning(
            f"{detail}; its Lease says that it is leaving", "Unless it is stopping, read the gateway's log."
        )
    return ok(detail)


def _why_missed(evidence: Evidence, replica: Replica, found: list[Replica]) -> tuple[str, str]:
    if problems := evidence.desired.problems.get(replica.name):
        return str(problems[0]), f"Check its --endpoint. {_SAME_FLAGS}"
    if not (endpoint := replica.endpoint):
        return "it announces no endpoint", "Give its sidecar an --endpoint."
    expires = "If that pod has gone, its Lease expires by itself."
    if any(other.endpoint == endpoint for other in found):
        return (
            f"other replicas answer behind {endpoint}, so its balancer may have client-address affinity",
            f"{_sentence(NO_AFFINITY)} {expires}",
        )
    return (
        f"no handshake comes back from {endpoint}",
        "Check that both sidecars run, and that UDP from here reaches that endpoint and, behind it, "
        f"the replica's --listen-port. {expires}",
    )


def _problems(evidence: Evidence, prefix: str) -> list[str]:
    problems = evidence.desired.problems
    return [f"{name}: {problems[name][0]}" for name in sorted(problems) if name.startswith(prefix)]


def _name(gateway: GatewayPeer) -> str:
    return named(gateway.name, gateway.holder)


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
