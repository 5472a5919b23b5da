"""Does the plan give the node what it needs?"""

import difflib

from chains.addresses import parse_destination
from kubeletdnat.config import Config
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, broken, count, first_of, ok, skipped, warning
from kubeletdnat.plan.desired import Desired, NodePlan
from kubeletdnat.plan.first_address import unmapped_first
from kubeletdnat.plan.problems import Problem, Reason

_REMEDIES = {
    Reason.MALFORMED: "Look at `kubectl get node {node} -o yaml`, and at whatever writes that field.",
    Reason.NO_ADDRESS: (
        "Check the kubelet's --node-ip and the cloud controller, then --node-cidr and --exclude-cidr."
    ),
    Reason.TOO_MANY_ADDRESSES: "Find out what writes so many addresses to {node}, or set --node-cidr.",
    Reason.NO_TARGET: (
        "If it has only an ExternalIP, set --target-address-types InternalIP,ExternalIP at both ends. "
        "If it has only the other address family, add a --node-access-network for that."
    ),
    Reason.UNMAPPED_FIRST: (
        "Add a --node-access-network of that family at both ends, or put the other family first in the "
        "kubelet's --node-ip. Or change the API server's --kubelet-preferred-address-types."
    ),
    Reason.BAD_PORT: "Correct the kubelet's --port, or add the port with --allowed-port.",
    Reason.CLASH: (
        "Delete the one that is dead, or give {node} or {holder} another address. Or, at both ends, "
        "name the nodes' networks in --remote-network, or set --on-clash reassign."
    ),
    Reason.NETWORK_FULL: "Use a larger --node-access-network at both ends.",
    Reason.SETTINGS_DIFFER: "Give both ends of the tunnel the same value.",
    Reason.UNCONFIRMED: "If that lasts, the gateway is stuck or has lost the API server.",
    Reason.ADDRESS_TAKEN: (
        "A connection to that address reaches {holder}. Delete that Node if it is dead. If the two share it "
        "behind a NAT, put InternalIP first in the API server's --kubelet-preferred-address-types."
    ),
    Reason.PROTECTED: (
        "Translating that would cut us off. Correct the kubelet's --node-ip or --port, or delete the Node."
    ),
    Reason.NO_KEY: (
        "Start `kubeletdnat run --role node --wireguard` on {node}, and read its log. "
        "A control plane can also reach it by a gateway, with `--role gateway --wireguard`."
    ),
    Reason.BAD_KEY: "Start the agent on {node}. It publishes the right key by itself.",
    Reason.KEY_TAKEN: (
        "{node} may be a clone of {holder}. Delete the key file on {node} and reboot it. Without a reboot, "
        "stop its agent, delete the file, run `kubeletdnat cleanup` and start the agent again."
    ),
    Reason.BAD_PREFIX: (
        "Widen --cluster-cidr on every member, or register {node} again with another pod CIDR."
    ),
    Reason.PREFIX_TAKEN: (
        "Delete {holder} if it is dead. Otherwise register {node} again with other addresses."
    ),
    Reason.BAD_ENDPOINT: "Give the agent on {node} an --endpoint outside the tunnel's networks.",
}


def check_nodes(evidence: Evidence) -> Finding:
    if not evidence.knows_nodes:
        return skipped("needs the Nodes")
    if not evidence.nodes and evidence.asked_for:
        selected = f" that matches --selector {evidence.config.selector}" if evidence.config.selector else ""
        return broken(
            f"there is no Node named {evidence.asked_for}{selected}", _suggest(evidence, evidence.asked_for)
        )
    if not evidence.nodes:
        return warning("there are no Nodes")
    troubled = [planned for planned in evidence.nodes if planned.problems]
    # Asked about all, we do not cry wolf over a node that is down anyway, or has another address that works.
    if grave := [
        planned
        for planned in troubled
        if evidence.asked_for or (planned.node.ready and not has_a_way(planned))
    ]:
        return broken(*_explain(grave))
    if bare := [
        got.node.name
        for got in evidence.expected_up
        if lacks_pod_cidr(got, evidence.desired, evidence.config)
    ]:
        return broken(
            f"{first_of(bare)} has no spec.podCIDR, so the mesh carries nothing to its pods",
            "If the CNI plugin assigns addresses by itself, leave out --cluster-cidr on every member. "
            "Otherwise give the controller manager --allocate-node-cidrs, or the agent --pod-cidr.",
        )
    if troubled:
        return warning(*_explain(troubled))
    if doubtful := [
        got._replace(problems=found) for got in evidence.nodes if (found := doubts(got, evidence.config))
    ]:
        return warning(*_explain(doubtful))
    if not evidence.asked_for:
        return ok(f"{count(len(evidence.nodes), 'node')}, none with a problem")
    (planned,) = evidence.nodes
    mapping = ", ".join(
        f"{target} has {'access' if way in planned.access else 'transit'} address {way}"
        for target, way in planned.via.items()
    )
    return ok(mapping) if planned.node.ready else warning(f"{mapping}, but the Node is not Ready")


def _suggest(evidence: Evidence, asked_for: str) -> str:
    """The API server's error gives an address, and that is what people paste."""
    names = sorted(evidence.desired.nodes)
    if dialled := parse_destination(asked_for):
        for planned in map(evidence.desired.nodes.__getitem__, names):
            if dialled.address in planned.addressing.addresses + planned.access:
                name = planned.node.name
                return f"{dialled.address} is an address of {name}. Run `kubeletdnat doctor {name}`."
    if dialled or ":" in asked_for or "/" in asked_for:
        return "Doctor takes a NODE, an ADDRESS:PORT, an [IPV6]:PORT, or service/NAMESPACE/NAME[:PORT]."
    guess = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(asked_for, names, 1))
    return f"{guess}`kubeletdnat status` lists the nodes."


def doubts(planned: NodePlan, config: Config) -> tuple[Problem, ...]:
    """What is a problem only if the API server prefers external addresses, which we cannot see."""
    found = unmapped_first(planned.node, "ExternalIP", config) if planned.access else ()
    return tuple(problem for problem in found if problem not in planned.problems)


def has_a_way(planned: NodePlan) -> bool:
    """Whether each of its problems costs it no more than a spare address."""
    reasons = {problem.reason for problem in planned.problems}
    spare = {Reason.ADDRESS_TAKEN, Reason.NO_TARGET, Reason.TOO_MANY_ADDRESSES}
    return not reasons or (bool(planned.translations) and reasons <= spare)


def lacks_pod_cidr(planned: NodePlan, desired: Desired, config: Config) -> bool:
    """A gateway carries all of --cluster-cidr."""
    return desired.needs_agents and bool(config.cluster_cidrs) and not planned.node.pod_cidrs


def _explain(nodes: list[NodePlan]) -> tuple[str, str]:
    lines = [f"{got.node.name}: {got.problems[0]}" for got in nodes]
    problem = nodes[0].problems[0]
    return first_of(lines), _REMEDIES[problem.reason].format(node=nodes[0].node.name, holder=problem.holder)
