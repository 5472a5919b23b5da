"""Does anything lead to an address or a Service, and does it answer there?"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from chains.addresses import Address
from kubeletdnat.cluster.services import Service, TooManyError
from kubeletdnat.config import values
from kubeletdnat.doctor import black_hole, far_end, remote
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, first_of, ok, sample, skipped, warning
from kubeletdnat.doctor.reach import WRONG_PATH
from kubeletdnat.errors import ApiError
from kubeletdnat.observe.dial import Result, Verdict
from kubeletdnat.observe.probe import SERVICE_CONNECTS_PER_SECOND
from kubeletdnat.plan.calls import Call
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
    details = [result.detail for _, result in results]
    more = f" (and {len(details) - 4} more)" * (len(details) > 4)
    return _worst(_misses(evidence, results)) or ok("; ".join(details[:4]) + more)


def check_services(evidence: Evidence) -> Finding:
    """Those of all webhooks and aggregated APIs."""
    subject = evidence.subject
    if subject.unread and not subject.services:
        detail = f"did not look at webhooks and aggregated APIs: {_why_unread(subject.unread)}"
        is_refused = all(error.status == 403 for error in subject.unread)
        is_expected = is_refused or not evidence.has_api
        return Finding(State.SKIPPED if is_expected else State.WARNING, detail, _GRANT * is_refused)
    results = _dial(evidence)
    if found := _worst([*_obstacles(evidence), *_misses(evidence, results), *_unread(subject.unread)]):
        unread = subject.unread and "did not look" not in found.detail
        more = f"; did not look at all: {_why_unread(subject.unread)}" if unread else ""
        return found._replace(detail=found.detail + more)
    if not subject.services:
        return ok("no webhook or aggregated API names a Service")
    external = sum(bool(service.external_name) for service in subject.services)
    return ok(
        f"reached {count(len(subject.services) - external, 'Service')} of webhooks and aggregated APIs"
        + f"; did not dial {count(external, 'ExternalName')}" * bool(external)
    )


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
        return f"{target} is a port of {evidence.desired.holder(target.destination)}"
    return f"{target} is routed through {evidence.config.interface}"


# Before any connect


def _why_unread(errors: Sequence[ApiError]) -> str:
    rights = [str(error).rpartition("a role that may ")[2] for error in errors if error.status == 403]
    others = [str(error) for error in errors if error.status != 403]
    refused = [f"we may not {', '.join(list(dict.fromkeys(rights))[:6])}"] if rights else []
    return "; ".join(refused + others[:1])


def _unread(errors: Sequence[ApiError]) -> Iterator[Finding]:
    if errors:
        if any(error.status == 403 for error in errors):
            remedy = _GRANT
        elif all(isinstance(error, TooManyError) for error in errors):
            remedy = "Name a Service to be sure of it."
        else:
            remedy = "Name a Service to be sure of it, or give a longer --timeout."
        yield warning(f"did not look at all: {_why_unread(errors)}", remedy)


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
            yield Finding(
                state, f"{where}, so it cannot reach {target}: {remote.ONE_DNAT}", remote.LEAVE_THE_HOST
            )
    for service in evidence.subject.services:
        yield from _faults_of(evidence, service, has_targets=service.reference in with_targets)


def _faults_of(evidence: Evidence, service: Service, *, has_targets: bool) -> Iterator[Finding]:
    """Asked about all, we do not cry wolf over a Service that is down anyway."""
    is_asked_for, name = evidence.subject.is_a_target, name_of(service)
    grave = State.BROKEN if is_asked_for else State.WARNING
    if service.fault:
        remedy = "Look at `kubectl get services --all-namespaces`, and at whatever names this one."
        yield Finding(grave, f"{name} {service.fault}", remedy)
    elif service.external_name:
        if is_asked_for:
            yield warning(
                f"{name} is an ExternalName for {service.external_name}, which doctor does not dial",
                "The API server resolves that name in its own pod. Run doctor with that ADDRESS:PORT.",
            )
    elif service.endpoints == () or not has_targets:
        known = "has no ready endpoint" if service.endpoints is not None else "has no known endpoint"
        yield Finding(State.WARNING if has_targets else grave, f"{name} {known}", _see_pods(service))
    elif service.users and not (service.cluster_ips or evidence.config.aggregator_routing):
        yield warning(
            f"{name} is headless, so the API server can dial it only with {_AGGREGATOR}",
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
    lost = [each for each in evidence.subject.targets if not (each.call or each.kept_by)]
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
    nodes = [planned for _, planned in sorted(evidence.desired.nodes.items())]
    if target.part == Part.CLUSTER_IP:
        name, meaning = "SERVICE_CIDR", "the API server's --service-cluster-ip-range"
    elif any(address in planned.addressing.addresses for planned in nodes):
        name, meaning = "NODE_CIDR", "the nodes' network"
    elif target.part or any(_holds(text, address) for planned in nodes for text in planned.node.pod_cidrs):
        name, meaning = "POD_CIDR", "the pods' network"
    else:
        name, meaning = "CIDR", "the network of Services, pods or nodes"
    return name, f" {name} is {meaning}, which holds {address}."


def _holds(network: str, address: Address) -> bool:
    try:
        return address in values.network(network)
    except ValueError:
        return False


# Connecting


def _dial(evidence: Evidence) -> list[tuple[Target, Result]]:
    """Nothing that the cluster names is dialled in the seed. An address that is kept local is."""
    calls = [
        (target, target.call or Call("", target.destination, target.destination.address, None))
        for target in evidence.subject.targets
        if target.call or (target.kept_by and not target.service)
    ]
    distinct = list(dict.fromkeys(call for _, call in calls))
    results = dict(evidence.dial(distinct, SERVICE_CONNECTS_PER_SECOND)) if calls else {}
    return [(target, results[call]) for target, call in calls]


def _misses(evidence: Evidence, results: list[tuple[Target, Result]]) -> Iterator[Finding]:
    reached = [target for target, result in results if result.verdict == Verdict.REACHED]
    is_first = True
    for target, (verdict, detail) in results:
        service = target.service
        if verdict == Verdict.REACHED:
            continue
        detail = f"{target.part} of {name_of(service)}: {detail}" if service else detail
        if service and service.endpoints == () and verdict != Verdict.WRONG_PATH:
            if evidence.subject.is_a_target:
                yield broken(f"{detail}; it has no ready endpoint", _see_pods(service))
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
