"""Does another program's rule take the connection before ours, or drop it?"""

from chains.addresses import Address, Destination
from chains.foreign import survey, tables
from chains.foreign.survey import Obstacle, Trip
from chains.foreign.walk import Action
from kubeletdnat.doctor import leftovers, pods
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, first_of, ok, skipped, warning
from kubeletdnat.observe.dial import Verdict, dial
from kubeletdnat.plan.calls import Call
from kubeletdnat.sync.outcomes import Step

_LONGEST_RULE = 300
_MOST_TRIED = 8
_REMOVE = "Delete or narrow that rule. Find the program that wrote it, or it may come back."
_ALLOW = "Add a rule to that chain that accepts these connections and their answers."


def check_foreign_rules(evidence: Evidence) -> Finding:
    if surplus := [f"`{rule.text[:_LONGEST_RULE]}`" for rule in evidence.rules.surplus]:
        return broken(f"among our rules is one that does not belong: {first_of(surplus)}", RESTORE)
    dialled_pods = [
        target.destination
        for target in (evidence.subject.targets if evidence.desired.has_gateway else ())
        if any(target.destination.address in network for network in evidence.config.cluster_cidrs)
    ]
    if not (evidence.translations or evidence.crossings or dialled_pods):
        return skipped("there is no connection to follow")
    frame = evidence.frame
    chains, faults = tables.read(frame)
    trips = []
    for planned, (address, port), to in evidence.followed:
        dialled = Destination(address, port or planned.addressing.port or evidence.config.default_port)
        trips.append(_trip(evidence, dialled, to))
    trips += [_trip(evidence, dialled, to) for dialled, to, _ in evidence.crossings]
    trips += [_trip(evidence, pod, pod.address) for pod in dialled_pods]
    # Of each rule, for kubelets and for pods. Two of each, since a redirect may lead to the first.
    doubts: dict[tuple[str, bool], dict[Address, tuple[Obstacle, Trip]]] = {}
    for trip in trips + pods.trips(evidence):
        for obstacle in survey.obstacles(chains, trip, frame, evidence.backend):
            if (
                obstacle.action == Action.SNAT
                and trip.is_forwarded
                and not (trip.is_translated or trip.is_leaving)
            ):
                continue  # a pod answers any source by way of its node
            is_sure = obstacle.surely_matches and not obstacle.is_tied
            if _is_broken_by(evidence, obstacle, trip, is_sure=is_sure):
                return broken(*_explain(obstacle, trip, is_sure=is_sure))
            if obstacle.surely_matches or not obstacle.is_for_answers:
                alike = doubts.setdefault((obstacle.rule, trip.is_translated), {})
                if len(alike) < 2:
                    alike.setdefault(trip.sent_to, (obstacle, trip))
    ranked = [doubt for alike in doubts.values() for doubt in alike.values()]
    ranked.sort(key=lambda doubt: (not doubt[0].surely_matches, doubt[0].action == Action.DROP))
    for doubt in ranked[:_MOST_TRIED]:
        if _is_borne_out(evidence, *doubt):
            return broken(*_explain(*doubt, is_sure=True))
    if old := leftovers.rules(evidence, chains):
        return warning(
            f"an earlier run with other flags, or another controller, has left {'; '.join(old[:4])}",
            "Delete what nothing uses. `kubeletdnat cleanup` with the earlier flags does that.",
        )
    if ranked:
        return warning(*_explain(*ranked[0], is_sure=False))
    if faults:
        return warning(f"some tables could not be read: {first_of(faults)}")
    if others := evidence.drift_in(Step.LEFTOVERS).leftovers:
        return warning(f"rules of ours are left over in {' and '.join(others)}", RESTORE)
    is_sample = len(evidence.followed) < len(evidence.translations)
    return ok(
        "none is in the way" + (f" of a sample of {len(evidence.followed)} translations" if is_sample else "")
    )


def _trip(evidence: Evidence, dialled: Destination, to: Address) -> Trip:
    role = evidence.config.role
    way = evidence.netlink.way_to(dialled.address if role.dials else to)
    source = way.source if way and role.dials else None
    interface = evidence.name_of(way.link) if way else None
    return Trip(dialled, to, source, interface, is_forwarded=role.relays)


def _is_broken_by(evidence: Evidence, obstacle: Obstacle, trip: Trip, *, is_sure: bool) -> bool:
    """With no connect to go by."""
    if obstacle.action == Action.SNAT:
        # Another source address does no harm if answers come back to it. Peers take none from a stranger.
        return is_sure and not trip.is_translated
    if obstacle.action == Action.DNAT and not (evidence.config.role.dials or is_sure):
        # Nobody else can notice: the caller does not know who should answer it.
        return obstacle.sends_to != trip.sent_to
    return is_sure


def _is_borne_out(evidence: Evidence, obstacle: Obstacle, trip: Trip) -> bool:
    """By a real connect. Silence proves nothing, and only the control plane's own connects meet our rules."""
    if not evidence.config.role.dials or obstacle.action == Action.DROP:
        return False
    if evidence.rules.missing or evidence.rules.affects(trip.dialled):
        return False  # it would stray anyway
    ((_, result),) = dial(
        [Call("", trip.dialled, trip.sent_to, evidence.config.interface)], evidence.conntrack
    )
    # The kernel forgets a refused connection at once, and with it where that went.
    return result.verdict == Verdict.WRONG_PATH or (
        result.verdict == Verdict.REFUSED and obstacle.surely_matches and obstacle.action == Action.DNAT
    )


def _explain(obstacle: Obstacle, trip: Trip, *, is_sure: bool) -> tuple[str, str]:
    connections = f"{'answers from' if obstacle.is_for_answers else 'connections to'} {trip.dialled}"
    ahead_of_rule, ahead_of_masquerade = " ahead of our rule", " ahead of our masquerade"
    if not trip.is_translated:
        ahead_of_rule = ahead_of_masquerade = ""
        caller = trip.source or "a replica"
        connections += f", a pod's address, {'for' if obstacle.is_for_answers else 'from'} {caller}"
    ours = "masquerade" if obstacle.hook == "postrouting" else "translation"
    verb, rest = {
        Action.DROP: ("block", connections),
        Action.DNAT: ("redirect", connections + ahead_of_rule),
        Action.SNAT: ("change", f"the source of {connections}{ahead_of_masquerade}"),
        Action.UNTRACK: ("exempt", f"{connections} from conntrack, and so from NAT"),
    }.get(obstacle.action, ("let", f"{connections} skip our {ours}"))
    effect = f"{verb}s {rest}" if is_sure else f"may {verb} {rest}"
    remedy = _ALLOW if obstacle.is_policy else _REMOVE
    if obstacle.tool == "nftables" and not obstacle.is_policy:
        remedy += " `nft -a list ruleset` shows the handles."
    if not is_sure:
        remedy = f"If these connections work, ignore this. Otherwise: {remedy[0].lower()}{remedy[1:]}"
    return f"another program's rule {effect}: {obstacle.rule[:_LONGEST_RULE]}", remedy
