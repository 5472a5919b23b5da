"""The steps in the order in which a packet depends on them."""

from collections.abc import Callable

from chains.errors import NEEDS_NET_ADMIN, KernelError
from kubeletdnat.cluster.snapshot import Snapshot
from kubeletdnat.config import Config
from kubeletdnat.doctor import (
    egress,
    foreign_rules,
    gateways,
    netfilter,
    network,
    nodes,
    reach,
    routing,
    targets,
)
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, ok, skipped
from kubeletdnat.doctor.lease import check_lease
from kubeletdnat.doctor.leftovers import stale_routes
from kubeletdnat.doctor.subject import Question, Subject
from kubeletdnat.errors import ApiError
from kubeletdnat.host.privileges import require_net_admin
from kubeletdnat.plan import fixed
from kubeletdnat.sync.kernel import Kernel


def diagnose(
    config: Config, question: Question, read_cluster: Callable[[], Snapshot], deadline: float
) -> tuple[str | None, dict[str, Finding]]:
    """The node that the question is about, and the findings. A broken step stops only those that need it."""
    try:
        require_net_admin()
    except KernelError:
        remedy = f"Run this inside the sidecar's container, which must {NEEDS_NET_ADMIN}."
        lacks = broken("this process lacks the NET_ADMIN capability", remedy)
        return _cut_short(config, question, {"privileges": lacks})
    findings = {"privileges": ok("NET_ADMIN")}
    try:
        kernel = Kernel(config)
        try:
            snapshot = read_cluster()
        except ApiError as error:
            evidence = Evidence(config, kernel, None, question, deadline)
            api = _api_failed(evidence, error)
        else:
            evidence = Evidence(config, kernel, snapshot, question, deadline)
            api = ok(f"{count(len(snapshot.nodes), 'Node')} from {snapshot.source}")
    except KernelError as error:
        remedy = "Give the container what that names, or choose another --backend."
        return _cut_short(config, question, findings | {"backend": broken(str(error), remedy)})
    findings.update(backend=ok(f"{evidence.backend}: {evidence.why_backend}"), api=api)
    for name, check in _checks(config, evidence.subject, evidence).items():
        try:
            findings[name] = check(evidence)
        except KernelError as error:
            findings[name] = broken(
                f"could not be checked: {error}", "Remove that cause, and run doctor again."
            )
    return evidence.asked_for, findings


def _cut_short(
    config: Config, question: Question, findings: dict[str, Finding]
) -> tuple[str | None, dict[str, Finding]]:
    subject = Subject(question, question if isinstance(question, str) else None)
    blocked = skipped(f"needs {next(reversed(findings))}")
    steps = "privileges", "backend", "api", *_checks(config, subject)
    return subject.node, {step: findings.get(step, blocked) for step in steps}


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
        ("lease", check_lease, config.own_lease and (not evidence or evidence.knows_leases)),
        ("target", targets.check_target, subject.is_a_target),
        ("node", nodes.check_nodes, is_about_nodes),
        ("rule", netfilter.check_rule, (is_about_nodes or meets_translations) and not config.has_socket),
        ("jump", netfilter.check_jump, not config.has_socket),
        (
            "remote-networks",
            netfilter.check_remote_networks,
            config.remote_networks and not config.has_socket,
        ),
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
        ("socket", egress.check_socket, config.has_socket),
        ("connect", reach.check_connect if is_about_nodes else targets.check_connect, True),
        ("services", targets.check_services, subject.question is None and not config.role.has_node),
        ("webhooks", targets.check_webhooks, subject.blockers is not None),
        ("selector", egress.check_selector, config.has_socket),
    )
    return {name: check for name, check, applies in steps if applies}


def _api_failed(evidence: Evidence, error: ApiError) -> Finding:
    meanwhile = "Meanwhile the rules stay as they are, and new nodes get none."
    if error.status == 401:
        return broken(str(error), f"Renew the credentials in the kubeconfig. {meanwhile}")
    if error.status == 403:
        return broken(
            str(error), f"Bind our user to a role with those rights; manifests/ has one. {meanwhile}"
        )
    check = f"that the API server is up, and the address and CA in the kubeconfig. {meanwhile}"
    # The API server is our neighbour, so a stale route can cut it off from etcd, and us from it.
    if (stale := stale_routes(evidence)) and stale.state == State.BROKEN:
        return broken(
            f"{stale.detail}, which may cut off etcd, DNS or the API server: {error}",
            f"{stale.remedy} If that does not help: check {check}",
        )
    return broken(str(error), f"Check {check}")
