"""Does the plan give the node what it needs?"""

import difflib
from collections.abc import Iterable

from chains.addresses import parse_destination
from kubeletdnat.doctor.evidence import Evidence
from kubeletdnat.doctor.findings import Finding, State, broken, count, first_of, ok, skipped, warning
from kubeletdnat.doctor.node_verdict import judge
from kubeletdnat.plan.desired import NodePlan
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
    verdicts = judge(evidence, evidence.nodes)
    # Asked about all, we do not cry wolf over a node that is down anyway, or has another address that works.
    expected_up = [each for each in verdicts if evidence.asked_for or each.planned.node.ready]
    grave = (each.planned for each in expected_up if evidence.asked_for or not each.has_a_way)
    if found := _explain(State.BROKEN, ((planned, planned.problems) for planned in grave)):
        return found
    if bare := [each.planned.node.name for each in expected_up if each.lacks_pod_cidr]:
        return broken(
            f"{first_of(bare)} has no spec.podCIDR, so the mesh carries nothing to its pods",
            "If the CNI plugin assigns addresses by itself, leave out --cluster-cidr on every member. "
            "Otherwise give the controller manager --allocate-node-cidrs, or the agent --pod-cidr.",
        )
    if found := _explain(State.WARNING, ((planned, planned.problems) for planned in evidence.nodes)):
        return found
    if found := _explain(State.WARNING, ((each.planned, each.doubts) for each in verdicts)):
        return found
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
    dialled = parse_destination(asked_for)
    if dialled and (owners := evidence.nodes_at(dialled.address)):
        name = owners[0].node.name
        return f"{dialled.address} is an address of {name}. Run `kubeletdnat doctor {name}`."
    if dialled or ":" in asked_for or "/" in asked_for:
        return "Doctor takes a NODE, an ADDRESS:PORT, an [IPV6]:PORT, or service/NAMESPACE/NAME[:PORT]."
    guess = "".join(
        f"Did you mean {name}? " for name in difflib.get_close_matches(asked_for, evidence.desired.nodes, 1)
    )
    return f"{guess}`kubeletdnat status` lists the nodes."


def _explain(state: State, nodes: Iterable[tuple[NodePlan, tuple[Problem, ...]]]) -> Finding | None:
    """The first problem of the first node that has any."""
    if not (troubled := [(planned.node.name, problems[0]) for planned, problems in nodes if problems]):
        return None
    name, problem = troubled[0]
    remedy = _REMEDIES[problem.reason].format(node=name, holder=problem.holder)
    return Finding(state, first_of([f"{name}: {problem}" for name, problem in troubled]), remedy)
