"""The rules that give each replica behind a balancer a UDP flow of its own."""

import re
from dataclasses import replace

from kubeletdnat.doctor.members import Leases
from kubeletdnat.plan.desired import Desired
from kubeletdnat.sync.status import Status

_OURS = re.compile(
    r"^chain flows(: type .*|: .* udp dport \d+-\d+ dnat .*)?$|^chain hide: .* udp sport .* fully-random$"
    r"|^[-:N ]*KDNAT-\w+-(hide-)?flows$|-j KDNAT-\w+-(hide-)?flows$"
    r"| -m udp --sport \d+ (--dport \d+:\d+ -j DNAT |.* -j MASQUERADE --random-fully$)"
)


def without_spare_rules(status: Status, desired: Desired, leases: Leases) -> Status:
    """A node's agent keeps them while one replica is left, and without the Leases we know of no balancer."""
    if leases.are_listed and not desired.config.role.has_node:
        return status
    rules = status.drift.rules
    surplus = [line for line in rules.surplus if not _OURS.search(line)]
    return status._replace(drift=status.drift._replace(rules=replace(rules, surplus=surplus)))
