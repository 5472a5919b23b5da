"""Does anything lead to an address or a Service, and does it answer there?"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from kubeletdnat.cluster.services import Service, TooManyError
from kubeletdnat.doctor import black_hole, egress, far_end, pods
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, first_of, ok, sample, skipped, warning
from kubeletdnat.doctor.netfilter import LEAVE_THE_HOST, ONE_DNAT
from kubeletdnat.doctor.reach import WRONG_PATH
from kubeletdnat.doctor.subject import NoApiError
from kubeletdnat.errors import ApiError
from kubeletdnat.observe.dial import Result, Verdict
from kubeletdnat.observe.service_verdict import Flaw, dial_targets, flaw_of
from kubeletdnat.plan.targets import Part, Target, name_of

_GRANT = "manifests/components/service-checks grants the rights."
_AGGREGATOR = "--enable-aggregator-routing"
_MOST_EXPLAINED = 20


def check_target(evidence: Evidence) -> Finding:
    subject = evidence.subject
    if subject.unread and not subject.services:
        remedy = f"Give doctor an ADDRESS:PORT, which needs no right. {_GRANT}"
        return broken(f"did not look: {_why_unread(subject.unread)}", remedy)
    if found := _worst([*_obstacles(evidence), *_unread(subject.unread)]):
        return found
    if subject.node:
        return ok(f"{subject.question} is the kubelet of {subject.node}")
    return ok(first_of([_describe(evidence, target) for target in subject.targets]))


def check_connect(evidence: Evidence) -> Finding:
    results = _dial(evidence)
    if not results:
        return skipped("needs a target that something leads to")
    return _worst(_misses(evidence, results)) or ok(first_of([result.detail for _, result in results], 4))


def check_services(evidence: Evidence) -> Finding:
    """Those of all webhooks and aggregated APIs."""
    subject = evidence.subject
    if subject.unread and not subject.services:
        detail = f"did not look at webhooks and aggregated APIs: {_why_unread(subject.unread)}"
        if all(error.status == 403 for error in subject.unread):
            return skipped(detail, _GRANT)
        return skipped(detail) if isinstance(subject.unread[0], NoApiError) else warning(detail)
    results = _dial(evidence)
    faults, unread = [*_obstacles(evidence), *_misses(evidence, results)], _unread(subject.unread)
    if found := _worst(faults + unread):
        return found._replace(detail=f"{found.detail}; {unread[0].detail}") if faults and unread else found
    if not subject.services:
        return ok("no webhook or aggregated API names a Service")
    external = sum(bool(service.external_name) for service in subject.services)
    detail = f"reached {count(len(subject.services) - external, 'Service')} of webhooks and aggregated APIs"
    return ok(f"{detail}; did not dial {count(external, 'ExternalName')}" if external else detail)


def check_webhooks(evidence: Evidence) -> Finding:
    """Could one keep the gateways from coming back?"""
    subject = evidence.subject
    if subject.blockers:
        return warning(first_of(subject.blockers), subject.blockers[0].remedy)
    return ok(f"none{' that could be read' if subject.unread else ''} can keep a new gateway from starting")


def _worst(findings: Iterable[Finding]) -> Finding | None:
    if not (ranked := sorted(findings, key=lambda found: found.state != State.BROKEN)):
        return None
    alike = [found.detail for found in ranked if found.state == ranked[0].state]
    return ranked[0]._replace(detail=first_of(alike))


def _describe(evidence: Evidence, target: Target) -> str:
    address = target.destination.address
    for network, transit in sorted(evidence.config.remote_networks, key=lambda each: -each.network.prefixlen):
        if address in network and target.destination not in evidence.desired.translations:
            return f"{target} lies in the remote network {network}, by {transit}"
    if target.call and target.call.sent_to != address:
        return f"{target} is a port of {evidence.desired.holders.get(target.destination)}"
    return f"{target} is routed through {evidence.config.interface}"


# Before any connect


def _why_unread(errors: Sequence[ApiError]) -> str:
    rights = [error.action for error in errors if error.status == 403]
    others = [str(error) for error in errors if error.status != 403]
    refused = [f"we may not {', '.join(list(dict.fromkeys(rights))[:6])}"] if rights else []
    return "; ".join(refused + others[:1])


def _unread(errors: Sequence[ApiError]) -> list[Finding]:
    if any(error.status == 403 for error in errors):
        remedy = _GRANT
    elif all(isinstance(error, TooManyError) for error in errors):
        remedy = "Name a Service to be sure of it."
    else:
        remedy = "Name a Service to be sure of it, or give a longer --timeout."
    return [warning(f"did not look at all: {_why_unread(errors)}", remedy)] if errors else []


def _obstacles(evidence: Evidence) -> Iterator[Finding]:
    with_targets = {target.service.reference for target in evidence.subject.targets if target.service}
    missing_flags = cache(partial(_missing_flags, evidence))
    for target in evidence.subject.targets:
        state = State.BROKEN if target.is_needed else State.WARNING
        if target.kept_by:
            yield Finding(
                state if target.service else State.WARNING,
                f"{target} is kept local by {target.kept_by}, so whoever answers is the seed's",
                "If it is meant for the hosted cluster, narrow --keep-local, or use another address or port. "
                "Ports 53 and 2379, the API server and the tunnel's endpoints always stay local.",
            )
        elif not target.call:
            yield _no_way(evidence, target, state, missing_flags())
        elif evidence.host_node and target.part == Part.CLUSTER_IP and evidence.is_remote(target.destination):
            where = f"this gateway is in the host's network of {evidence.host_node}"
            yield Finding(state, f"{where}, so it cannot reach {target}: {ONE_DNAT}", LEAVE_THE_HOST)
    for service in evidence.subject.services:
        yield from _faults_of(evidence, service, has_targets=service.reference in with_targets)


def _faults_of(evidence: Evidence, service: Service, *, has_targets: bool) -> Iterator[Finding]:
    """Asked about all, we do not cry wolf over a Service that is down anyway."""
    is_asked_for, name = evidence.subject.is_a_target, name_of(service)
    grave = State.BROKEN if is_asked_for else State.WARNING
    match flaw := flaw_of(service, evidence.config, has_targets=has_targets):
        case Flaw.UNUSABLE:
            remedy = "Look at `kubectl get services --all-namespaces`, and at whatever names this one."
            yield Finding(grave, f"{name} {service.fault}", remedy)
        case Flaw.EXTERNAL if is_asked_for or evidence.config.has_socket:
            yield warning(
                f"{name} {flaw} for {service.external_name}, which doctor does not dial",
                "The egress socket refuses that name. Give the webhook a url."
                if evidence.config.has_socket
                else "The API server resolves that name in its own pod. Run doctor with that ADDRESS:PORT.",
            )
        case Flaw.NO_READY_ENDPOINT | Flaw.NO_KNOWN_ENDPOINT:
            yield Finding(State.WARNING if has_targets else grave, f"{name} {flaw}", _see_pods(service))
        case Flaw.HEADLESS:
            yield warning(
                f"{name} {flaw}, so the API server can dial it only with {_AGGREGATOR}",
                "If it has that flag, give us --aggregator-routing. Otherwise give the Service a ClusterIP.",
            )


def _see_pods(service: Service) -> str:
    namespace, name, _ = service.reference
    return f"Look at its pods, and at `kubectl -n {namespace} describe service {name}`."


def _no_way(evidence: Evidence, target: Target, state: State, remedy: str) -> Finding:
    config = evidence.config
    if not config.role.dials:
        detail = f"no --remote-network holds {target}, so we do not relay it"
        # A gateway without any may have somebody else's rules for that.
        state = state if config.remote_networks or evidence.subject.is_a_target else State.WARNING
    elif config.has_socket:
        detail = f"the egress socket refuses {target}: {egress.why_refused(evidence, target.destination)}"
        if evidence.is_remote(target.destination):
            return Finding(state, detail, "It needs a gateway. See the step `gateways`.")
    else:
        way = evidence.netlink.way_to(target.destination.address)
        fate = f"it leaves by {evidence.name_of(way.link)}, where a stranger may answer" if way else ""
        detail = f"no --remote-network holds {target}, so {fate or 'it has no route'}"
    if evidence.desired.needs_agents:
        remedy += " That needs a gateway. The mesh itself reaches pods, with --cluster-cidr."
    if target.part == Part.CLUSTER_IP:
        remedy += (
            f" If the API server has {_AGGREGATOR}, it dials no ClusterIP: say so with --aggregator-routing."
        )
    elif target.part and not target.is_needed:
        remedy += f" Only the pod and Service proxies, and an API server with {_AGGREGATOR}, dial endpoints."
    return Finding(state, detail, remedy)


def _missing_flags(evidence: Evidence) -> str:
    lost = [each for each in evidence.subject.targets if each.lacks_a_flag]
    networks: dict[str, str] = {}
    for part in (*Part, None):
        for each in sample([each for each in lost if each.part == part], _MOST_EXPLAINED):
            networks.setdefault(*_network_for(evidence, each))
    flags = " ".join(f"--remote-network {network}" for network in networks)
    return f"Add `{flags}` at both ends.{''.join(networks.values())}"


def _network_for(evidence: Evidence, target: Target) -> tuple[str, str]:
    """The missing flag's value. Where the cluster does not tell it, a placeholder and what that means."""
    address = target.destination.address
    if network := next((each for each in evidence.subject.service_networks if address in each), None):
        return str(network), ""
    nodes = evidence.all_nodes
    if target.part == Part.CLUSTER_IP:
        name, meaning = "SERVICE_CIDR", "the API server's --service-cluster-ip-range"
    elif any(address in planned.addressing.addresses for planned in nodes):
        name, meaning = "NODE_CIDR", "the nodes' network"
    elif target.part or any(address in cidr for planned in nodes for cidr in pods.cidrs_of(planned)):
        name, meaning = "POD_CIDR", "the pods' network"
    else:
        name, meaning = "CIDR", "the network of Services, pods or nodes"
    return name, f" {name} is {meaning}, which holds {address}."


# Connecting


def _dial(evidence: Evidence) -> list[tuple[Target, Result]]:
    results = dial_targets(evidence.subject.targets, evidence.conntrack)
    return [(target, result) for target, result in results if result.verdict != Verdict.NOT_CARRIED]


def _misses(evidence: Evidence, results: list[tuple[Target, Result]]) -> Iterator[Finding]:
    reached = [target for target, result in results if result.is_reached]
    is_first = True
    for target, (verdict, detail) in results:
        service = target.service
        if verdict == Verdict.REACHED:
            continue
        detail = f"{target.part} of {name_of(service)}: {detail}" if service else detail
        if service and verdict == Verdict.NO_BACKEND:
            if evidence.subject.is_a_target:
                yield broken(detail, _see_pods(service))
        else:
            # Only the first remedy is shown, and each may take a question to the gateway.
            yield broken(detail, _remedy(evidence, target, verdict, reached) if is_first else "")
            is_first = False
    if is_first and (found := black_hole.check(evidence, (each.call for each in reached if each.call))):
        yield found


def _remedy(evidence: Evidence, target: Target, verdict: Verdict, reached: list[Target]) -> str:
    if verdict == Verdict.WRONG_PATH:
        return WRONG_PATH
    if target.kept_by:
        return "It is kept local, so look in the seed."
    config, is_remote = evidence.config, evidence.is_remote(target.destination)
    is_relayed = (
        evidence.desired.has_gateway and target.call and evidence.goes_by_gateway(target.call.sent_to)
    )
    if not config.role.dials or (config.wireguard and not (is_remote or is_relayed)):
        return "Check that something listens there, and that no network policy or firewall keeps us out."
    flag = "--remote-network" if is_remote or not config.wireguard else "--cluster-cidr and --route"
    there = far_end.account(evidence, target.destination)
    pods_answer = any(each.service is target.service and each.part == Part.ENDPOINT for each in reached)
    if target.part == Part.CLUSTER_IP and pods_answer:
        return (
            f"Its endpoints answer. A gateway needs the same {flag}. It cannot reach ClusterIPs from the "
            "host's network, nor under Cilium without socketLB.hostNamespaceOnly. "
            f"{_AGGREGATOR} avoids them. {there}"
        )
    if verdict == Verdict.REFUSED:
        return f"Check that something listens there. If so, a firewall rejects the connection. {there}"
    if reached:
        return f"Other connections cross the tunnel. Check network policies and the gateway's {flag}. {there}"
    return f"Nothing comes back from the tunnel. Check that it is up, and the gateway's {flag}. {there}"
