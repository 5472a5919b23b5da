"""The rules that give each replica behind a balancer a UDP flow of its own."""

from dataclasses import replace

from chains.ruleset import Purpose
from kubeletdnat.config import Config
from kubeletdnat.doctor.members import Leases
from kubeletdnat.sync.inspection import KernelState


def without_spare_rules(status: KernelState, config: Config, leases: Leases) -> KernelState:
    """A node's agent keeps them while one replica is left, and without the Leases we know of no balancer."""
    if leases.are_listed and not config.role.has_node:
        return status
    rules = status.drift.rules
    surplus = [rule for rule in rules.surplus if rule.purpose != Purpose.FLOW]
    return status._replace(drift=status.drift._replace(rules=replace(rules, surplus=surplus)))
