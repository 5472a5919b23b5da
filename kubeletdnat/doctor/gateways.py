"""Have the gateways and the replicas found each other?"""

from collections.abc import Iterator

from kubeletdnat.doctor import far_end, reach
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, first_of, ok, skipped, warning
from kubeletdnat.doctor.members import SeenGateway, SeenReplica
from kubeletdnat.plan.problems import Reason
from kubeletdnat.plan.unreached import NO_AFFINITY
from kubeletdnat.sync.outcomes import Step

_ANNOUNCE = "The sidecar writes one by itself: check that it runs with these flags, and read its log."
_EXPIRES = "If that pod has gone, its Lease expires by itself."
_NO_NODE = "there is no node for a gateway to run on"
_SAME_FLAGS = "Give every member the same --member-network. Delete a Lease that nobody renews."


def check_gateways(evidence: Evidence) -> Finding:
    """On a replica."""
    if not evidence.knows_leases:
        return skipped("needs the Leases")
    found = _without_a_way(evidence)
    if found and found.state == State.BROKEN and not _needs_a_gateway(evidence):
        return warning(f"{found.detail}; these connections need none", found.remedy)
    return found or _with_other_flags(evidence, _describe(evidence))


def _with_other_flags(evidence: Evidence, described: Finding) -> Finding:
    if not (unlike := [each for each in evidence.gateways if each.peer.disagreement]):
        return described
    first = max(unlike, key=lambda each: each.is_in_use)
    detail = f"{first} has other flags: {first.peer.differences}"
    remedy = "Give both ends of the tunnel the same value."
    cut_off = [
        planned.node.name
        for planned in evidence.nodes
        if any(problem.reason == Reason.SETTINGS_DIFFER for problem in planned.problems)
    ]
    if first.is_in_use and first.peer.disagreement and not evidence.asked_for:
        cut_off += sorted(map(str, first.peer.disagreement.misread))
    if cut_off:
        return broken(f"{detail}; so nothing is sent to {first_of(cut_off)}", remedy)
    return warning(f"{detail}; {described.detail}", f"{remedy} {described.remedy}".strip())


def _needs_a_gateway(evidence: Evidence) -> bool:
    config = evidence.config
    return (
        any(planned.transit or not planned.peer for planned in evidence.expected_up)
        or any(evidence.goes_by_gateway(call.sent_to) for call in evidence.subject.calls)
        or (evidence.subject.question is None and bool(config.remote_networks or config.routes))
    )


def _without_a_way(evidence: Evidence) -> Finding | None:
    desired, gateways, live = evidence.desired, evidence.gateways, evidence.live_peers
    why = desired.why_unreached
    if not gateways:
        if unusable := _unusable(evidence):
            return broken(f"no gateway can be used: {first_of(unusable)}", _SAME_FLAGS)
        return broken(why.detail, _sentence(why.remedy)) if why else skipped(_NO_NODE)
    if not evidence.own_lease:
        return broken("this replica has no Lease, so no gateway knows of it", _ANNOUNCE)
    if not (in_use := evidence.gateway_in_use):
        return broken(f"no gateway that has a Lease is in use on {evidence.config.interface}", RESTORE)
    found = reach.misconfigured(evidence, [desired.peers[in_use.peer.key]._replace(name=str(in_use))])
    if found or in_use.is_answering:
        return found
    if spare := next((each for each in gateways if each.is_answering), None):
        return broken(f"{in_use} is in use and silent, while {spare} answers", RESTORE)
    if not why:
        return skipped(_NO_NODE)
    was_found = any(live[each.peer.key].handshake for each in gateways if each.peer.key in live)
    what = "no gateway answers any more" if was_found else "no gateway has found this replica"
    told = "".join(far_end.announced(evidence, gateway) for gateway in gateways[:2])
    return broken(f"{what}; the likely cause: {why.detail}", told + _sentence(why.remedy))


def _describe(evidence: Evidence) -> Finding:
    ordered = sorted(evidence.gateways, key=lambda each: (not each.is_in_use, each.is_answering))
    more = [f"{len(ordered) - 4} more"] if len(ordered) > 4 else []
    detail = "; ".join(
        [*map(_told, ordered[:4]), *more, count(evidence.failovers, "failover"), *_lanes(ordered)]
    )
    if silent := next((each for each in ordered if not each.is_answering), None):
        return warning(
            detail,
            f"{far_end.announced(evidence, silent)}Run doctor in {silent}. "
            f"{_EXPIRES}{reach.affinity_hint(evidence)}",
        )
    if failing := next((each for each in ordered if each.misses), None):
        return warning(
            f"{detail}; {failing} does not get through to {failing.misses}, and another gateway does",
            f"{far_end.announced(evidence, failing)}Run doctor in {failing}.",
        )
    if troubled := next((each for each in ordered if each.trouble), None):
        return warning(f'{detail}; {troubled} has trouble: "{troubled.trouble}"', "Mend what it names.")
    if ordered[0].peer.is_leaving:
        return warning(detail, "The sidecar moves as soon as a gateway that stays answers. Start one.")
    if unusable := _unusable(evidence):
        return warning(f"{detail}; {first_of(unusable)}", _SAME_FLAGS)
    if why := _why_one_lane(evidence):
        return ok(f"{detail}; a failover would reset streams, since {why}")
    return ok(detail)


def _why_one_lane(evidence: Evidence) -> str:
    config = evidence.config
    if config.no_routes:
        return "--no-routes leaves lane 1 without a route"
    if not config.twins:
        return "the flags leave no room for lane 1's networks"
    older = (f"{each} does not map lane 1" for each in evidence.gateways if not each.lease.has_lane_1)
    return evidence.desired.routing.why_no_twins or next(older, "")


def _told(gateway: SeenGateway) -> str:
    answer = "is silent" if gateway.round_trip is None else f"answers in {gateway.round_trip * 1000:.1f} ms"
    use = "is in use" if gateway.is_in_use else "stands by"
    use = "is leaving" if gateway.is_answering and gateway.peer.is_leaving else use
    return f"{gateway} {use} and {answer}"


def _lanes(gateways: list[SeenGateway]) -> Iterator[str]:
    for gateway in (each for each in gateways if each.lanes):
        lanes, name = " and ".join(map(str, gateway.lanes)), gateway.peer.holder or gateway.peer.name
        yield f"{name} is on lane {lanes}{', with streams to drain' if gateway.is_draining else ''}"


def check_replicas(evidence: Evidence) -> Finding:
    """On a gateway."""
    evidence.drift_in(Step.PEERS)
    if not evidence.knows_leases:
        return skipped("needs the Leases")
    if not (own := evidence.own_lease):
        return broken("this gateway has no Lease, so no replica accepts it", _ANNOUNCE)
    if not (replicas := evidence.replicas):
        return warning(
            f"no replica has a Lease in the namespace {evidence.config.member_namespace}",
            "Give the control plane's sidecar --wireguard, --endpoint and the same --member-namespace.",
        )
    found = [replica for replica in replicas if replica.is_found]
    if fault := reach.misconfigured(evidence, [replica.peer for replica in found if replica.peer]):
        return fault
    # A rollout leaves Leases behind. Those name the gateway that they last used.
    missed = [each for each in replicas if not (each.is_found or (found and each.lease.report.gateway))]
    if missed:
        cause, remedy = _why_missed(evidence, missed[0], found)
        return broken(f"has not found {first_of(missed)}: {cause}", remedy)
    users = sum(replica.uses_us for replica in found)
    detail = f"found {count(len(found), 'replica')}, with this gateway in use by {users}"
    if gone := [str(replica) for replica in replicas if not replica.is_found]:
        detail += f"; {first_of(gone)} has used a gateway, and may have gone"
    if own.report.is_leaving:
        return warning(
            f"{detail}; its Lease says that it is leaving", "Unless it is stopping, read the gateway's log."
        )
    return ok(detail)


def _why_missed(evidence: Evidence, replica: SeenReplica, found: list[SeenReplica]) -> tuple[str, str]:
    if problems := evidence.desired.problems.get(replica.name):
        return str(problems[0]), f"Check its --endpoint. {_SAME_FLAGS}"
    if not (endpoint := replica.endpoint):
        return "it announces no endpoint", "Give its sidecar an --endpoint."
    if any(other.endpoint == endpoint for other in found):
        return (
            f"other replicas answer behind {endpoint}, so its balancer may have client-address affinity",
            f"{_sentence(NO_AFFINITY)} {_EXPIRES}",
        )
    return (
        f"no handshake comes back from {endpoint}",
        "Check that both sidecars run, and that UDP from here reaches that endpoint and, behind it, "
        f"the replica's --listen-port. {_EXPIRES}",
    )


def _unusable(evidence: Evidence) -> list[str]:
    """The gateways whose Leases have a problem."""
    desired = evidence.desired
    names = (name for name in desired.problems if name not in desired.nodes and name not in desired.replicas)
    return [f"{name}: {desired.problems[name][0]}" for name in sorted(names)]


def _sentence(text: str) -> str:
    return f"{text[:1].upper()}{text[1:]}."
