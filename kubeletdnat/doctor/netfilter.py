"""Are our rules in the kernel?"""

from chains.addresses import Destination
from chains.ruleset import Frame, OutboundFrame, Purpose, RelayFrame, is_refusal
from kubeletdnat.doctor.evidence import RESTORE, Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped, warning

ONE_DNAT = "a connection gets only one DNAT in a network namespace, and ours comes before kube-proxy's"
LEAVE_THE_HOST = (
    "Run the gateway in a pod with a network of its own. Or give the API server "
    "--enable-aggregator-routing, and both ends --aggregator-routing."
)


def _lacking(evidence: Evidence, purpose: Purpose, consequence: str) -> Finding | None:
    rules = [rule for rule in evidence.rules.missing if rule.purpose == purpose]
    texts = [f"`{rule}`" for rule in sorted(rules, key=lambda rule: rule.is_declaration)]
    return broken(f"{consequence}: the kernel lacks {first_of(texts)}", RESTORE) if texts else None


def check_rule(evidence: Evidence) -> Finding:
    if not evidence.knows_nodes:
        return skipped("needs the Nodes")
    if not evidence.translations:
        return skipped("there is no translation to look for")
    wrong = [
        f"{key} of {planned.node.name} should go to {to}, but {_instead(evidence, key)}"
        for planned, key, to in evidence.translations
        if evidence.rules.affects(key)
    ]
    if wrong:
        return broken(first_of(wrong), RESTORE)
    if evidence.asked_for:
        return ok(", ".join(f"{key} -> {to}" for _, key, to in evidence.translations[:4]))
    if stale := sorted(evidence.rules.translations, key=Destination.sort_key):
        return warning(f"the kernel translates {first_of(stale)}, which no Node has", RESTORE)
    return ok(f"{count(len(evidence.translations), 'translation')} in the kernel")


def _instead(evidence: Evidence, key: Destination) -> str:
    if change := evidence.rules.translations.get(key):
        if is_refusal(change.before):
            return "the kernel refuses it"
        return f"the kernel sends it to {change.before}" if change.before else "the kernel has no rule for it"
    network = next(network for network in evidence.rules.unlinked if key.address in network)
    return f"the jump to the chain for {network} is missing"


def check_jump(evidence: Evidence) -> Finding:
    config = evidence.config
    packets = "connections made here" if config.role.dials else f"packets from {config.interface}"
    return _lacking(evidence, Purpose.JUMP, f"{packets} miss our rules") or ok(f"{packets} meet our rules")


def check_remote_networks(evidence: Evidence) -> Finding:
    if fault := _lacking(evidence, Purpose.PREFIX, "a remote network is not translated"):
        return fault
    if fault := _lacking(evidence, Purpose.EXEMPTION, "what should stay local is captured"):
        return fault
    if captured := evidence.captured:
        flag = f"--keep-local {','.join(map(str, captured[:5]))}"
        return warning(
            f"the open connection to {first_of(captured)} is not mapped, "
            "so it will be reset, and go to the hosted cluster when it is next dialled",
            f"If it is the seed's, give the sidecar `{flag}`. `kubeletdnat plan` lists them all.",
        )
    if evidence.host_node and not evidence.config.aggregator_routing:
        return warning(
            f"this gateway is in the host's network of {evidence.host_node}, "
            f"so it cannot reach ClusterIPs: {ONE_DNAT}",
            LEAVE_THE_HOST,
        )
    networks = ", ".join(f"{network} by {transit}" for network, transit in evidence.config.remote_networks)
    kept = ", ".join(map(str, evidence.frame.exempt))
    return ok(f"{networks}; kept local: {kept}" if kept else networks)


def check_masquerade(evidence: Evidence) -> Finding:
    return _lacking(evidence, Purpose.MASQUERADE, "answers have no way back") or ok(
        "relayed connections take this host's address"
        if evidence.config.role.relays
        else f"connections into {evidence.config.interface} take its address"
    )


def check_flows(evidence: Evidence) -> Finding:
    endpoints = ", ".join(str(balancer.endpoint) for balancer in evidence.frame.balancers)
    fault = _lacking(evidence, Purpose.FLOW, "no new flow reaches a replica")
    return fault or ok(f"each replica behind {endpoints} gets a UDP flow of its own")


def filter_duties(frame: Frame) -> list[str]:
    duties = [f"clamp TCP to MTU {frame.path_mtu}"] if frame.path_mtu else []
    if isinstance(frame, RelayFrame):
        duties.append("drop packets for unused access addresses")
        if frame.drops_unlisted:
            duties.append("forward to nothing that is not listed")
    if isinstance(frame, OutboundFrame) and frame.seal:
        duties.append("keep nodes from connecting to this pod")
    if frame.remaps_outbound:
        duties.append(f"confine remote networks to {frame.interface}")
    return duties


def check_filters(evidence: Evidence) -> Finding:
    rules = "the rules that " + " and ".join(filter_duties(evidence.frame))
    return _lacking(evidence, Purpose.FILTER, f"{rules} are incomplete") or ok(f"{rules} are in place")
