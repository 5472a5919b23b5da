"""The steps in the order in which a packet depends on them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from chains.errors import NEEDS_NET_ADMIN, KernelError
from kubeletdnat.cluster.snapshot import Snapshot, connect
from kubeletdnat.config import Config
from kubeletdnat.doctor import (
    flows,
    foreign_rules,
    gateways,
    lease,
    leftovers,
    netfilter,
    network,
    nodes,
    reach,
    remote,
    routing,
    targets,
    webhooks,
)
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, ok, skipped
from kubeletdnat.doctor.members import Leases
from kubeletdnat.doctor.subject import OpenReader, Question, Subject, look_up
from kubeletdnat.errors import ApiError
from kubeletdnat.host.netlink import Netlink
from kubeletdnat.host.privileges import require_net_admin
from kubeletdnat.observe.dial import is_routed_into
from kubeletdnat.plan import fixed
from kubeletdnat.plan.observations import Observations
from kubeletdnat.sync.inspection import inspect
from kubeletdnat.sync.kernel import open_kernel
from kubeletdnat.sync.outcomes import Step


class Cluster(NamedTuple):
    """How to ask it."""

    read: Callable[[], Snapshot]
    open_reader: OpenReader | None  # None with only a file of Nodes


class Diagnosis(NamedTuple):
    node: str | None  # that the question is about
    findings: dict[str, Finding]


def diagnose(config: Config, question: Question, cluster: Cluster) -> Diagnosis:
    """A broken step stops only those that cannot do without it."""
    findings: dict[str, Finding] = {}
    if evidence := _gather(config, question, cluster, findings):
        findings.update(_examine(evidence))
        return Diagnosis(evidence.asked_for, findings)
    subject = Subject(question, question if isinstance(question, str) else None)
    blocked = skipped(f"needs {next(reversed(findings))}")
    steps = (
        "privileges",
        "backend",
        "api",
        *(["lease"] if config.own_lease else []),
        *_checks(config, subject),
    )
    return Diagnosis(subject.node, {step: findings.get(step, blocked) for step in steps})


def _checks(
    config: Config, subject: Subject, evidence: Evidence | None = None
) -> dict[str, Callable[[Evidence], Finding]]:
    frame = evidence.frame if evidence else fixed.frame(config)
    meets_translations = evidence and evidence.translations
    if evidence:
        expects_gateways = evidence.desired.expects_gateways
    else:
        expects_gateways = config.wireguard and config.role.dials and bool(config.remote_networks)
    has_agents = not (config.role.relays or expects_gateways) or (
        evidence and any(planned.peer for planned in evidence.nodes)
    )
    is_about_nodes = bool(subject.node) or not subject.is_a_target
    steps = (
        ("target", targets.check_target, subject.is_a_target),
        ("node", nodes.check_nodes, is_about_nodes),
        ("rule", netfilter.check_rule, is_about_nodes or meets_translations),
        ("jump", netfilter.check_jump, True),
        ("remote-networks", remote.check_remote_networks, config.remote_networks),
        ("masquerade", netfilter.check_masquerade, True),
        ("filters", netfilter.check_filters, netfilter.filter_duties(frame)),
        ("flows", netfilter.check_flows, frame.balancers),
        ("foreign-rules", foreign_rules.check_foreign_rules, True),
        ("interface", network.check_interface, True),
        ("forwarding", network.check_forwarding, not config.role.dials),
        ("routes", routing.check_routes, True),
        ("overlap", routing.check_overlap, not config.role.relays),
        ("peer", reach.check_peers, config.wireguard and has_agents),
        ("gateways", gateways.check_gateways, expects_gateways),
        ("replicas", gateways.check_replicas, config.wireguard and config.role.relays),
        ("connect", reach.check_connect if is_about_nodes else targets.check_connect, True),
        ("services", targets.check_services, subject.question is None and not config.role.has_node),
        ("webhooks", webhooks.check_webhooks, subject.gateway_writes),
    )
    return {name: check for name, check, applies in steps if applies}


def _gather(
    config: Config, question: Question, cluster: Cluster, findings: dict[str, Finding]
) -> Evidence | None:
    """Adds the findings of the first steps, without which there is no evidence."""
    try:
        require_net_admin()
    except KernelError:
        remedy = f"Run this inside the sidecar's container, which must {NEEDS_NET_ADMIN}."
        findings["privileges"] = broken("this process lacks the NET_ADMIN capability", remedy)
        return None
    findings["privileges"] = ok("NET_ADMIN")

    try:
        kernel, netlink = open_kernel(config), Netlink()
        api, is_refused, snapshot = _learn_cluster(cluster.read)
        leases = Leases.of(snapshot, config, kernel.public_key) if snapshot else Leases()
        observations = Observations.of_snapshot(snapshot) if snapshot else Observations()
        desired, status = inspect(config, kernel, observations)
        knows_nodes = not api.remedy
        open_reader = cluster.open_reader if knows_nodes else None
        status = flows.without_spare_rules(status, config, leases)
        subject = Subject()
        if question or not config.role.has_node:
            why_not = "the Nodes come from a file" if knows_nodes else "needs api"
            is_routed = partial(is_routed_into, netlink, status.network.tunnel)
            subject = look_up(question, desired, config, open_reader or why_not, is_routed)
        evidence = Evidence(config, desired, status, netlink, subject, knows_nodes, bool(open_reader), leases)
        evidence.drift(Step.RULES)
        if not (knows_nodes or is_refused):
            api = leftovers.suspect_routes(evidence, api)
    except KernelError as error:
        remedy = "Give the container what that names, or choose another --backend."
        findings["backend"] = broken(str(error), remedy)
        return None
    findings.update(backend=ok(f"{status.backend}: {status.why_backend}"), api=api)
    if config.own_lease and leases.are_listed:
        findings["lease"] = lease.check_lease(config, connect(config), kernel.public_key, leases)
    return evidence


def _examine(evidence: Evidence) -> Iterator[tuple[str, Finding]]:
    checks = _checks(evidence.config, evidence.subject, evidence)
    for name, check in checks.items():
        try:
            yield name, check(evidence)
        except KernelError as error:
            yield name, broken(f"could not be checked: {error}", "Remove that cause, and run doctor again.")


def _learn_cluster(read_cluster: Callable[[], Snapshot]) -> tuple[Finding, bool, Snapshot | None]:
    """Also whether the API server works, and has turned us down."""
    try:
        snapshot = read_cluster()
    except ApiError as error:
        remedy = {
            401: "Renew the credentials in the kubeconfig.",
            403: "Bind our user to a role with those rights; manifests/ has one.",
        }.get(error.status or 0, "Check that the API server is up, and the address and CA in the kubeconfig.")
        remedy += " Meanwhile the rules stay as they are, and new nodes get none."
        return broken(str(error), remedy), error.status in (401, 403), None
    return ok(f"{count(len(snapshot.nodes), 'Node')} from {snapshot.source}"), False, snapshot
