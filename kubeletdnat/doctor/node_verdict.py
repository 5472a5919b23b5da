"""Whether a node is programmed and has a way, for `status` and for doctor alike."""

from typing import NamedTuple

from chains.addresses import host_network
from kubeletdnat.doctor.inspection import Inspection
from kubeletdnat.plan.desired import NodePlan
from kubeletdnat.plan.mapping import unmapped_first
from kubeletdnat.plan.problems import Problem, Reason

NO_GATEWAY = "no gateway carries it"
# These cost a node no more than a spare address, if it has another.
_HARMLESS = {Reason.ADDRESS_TAKEN, Reason.NO_TARGET, Reason.TOO_MANY_ADDRESSES}


class NodeVerdict(NamedTuple):
    planned: NodePlan
    has_a_way: bool  # in the plan
    lacks_pod_cidr: bool
    doubts: tuple[Problem, ...]  # problems only if the API server prefers external addresses
    is_programmed: bool  # in the kernel
    fault: str  # why not, where no problem says so

    @property
    def works(self) -> bool:
        return self.is_programmed and self.has_a_way and not self.lacks_pod_cidr

    @property
    def why_not(self) -> str:
        problems = map(str, self.planned.problems + self.doubts)
        return "; ".join(
            filter(None, [*problems, "it has no pod CIDR" if self.lacks_pod_cidr else "", self.fault])
        )


def judge(seen: Inspection, nodes: list[NodePlan]) -> list[NodeVerdict]:
    return [_judge(seen, *each) for each in zip(nodes, seen.drift.faults(nodes), strict=True)]


def _judge(seen: Inspection, planned: NodePlan, fault: str) -> NodeVerdict:
    config, desired = seen.config, seen.desired
    is_relayed = (planned.transit or not planned.peer) and (desired.has_gateway or desired.expects_gateways)
    if is_relayed and config.role.dials and not fault:
        fault = "" if all(seen.is_carried(host_network(to)) for to in planned.via.values()) else NO_GATEWAY
    needs_peer = config.wireguard and planned.node.name != config.node_name and not is_relayed
    if needs_peer and not (planned.peer or planned.problems):
        fault = "it has no agent, and is left to the gateways"
    has_rules = planned.translations or (planned.transit and not config.role.dials) or planned.goes_by_name
    reasons = {problem.reason for problem in planned.problems}
    doubts = unmapped_first(planned.node, "ExternalIP", config) if planned.access else ()
    return NodeVerdict(
        planned,
        has_a_way=not reasons or (bool(planned.translations) and reasons <= _HARMLESS),
        # A gateway carries all of --cluster-cidr.
        lacks_pod_cidr=desired.needs_agents and bool(config.cluster_cidrs) and not planned.node.pod_cidrs,
        doubts=tuple(doubt for doubt in doubts if doubt not in planned.problems),
        is_programmed=bool(planned.peer if needs_peer else has_rules) and not fault,
        fault=fault,
    )
