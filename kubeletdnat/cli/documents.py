"""The parts that the commands' JSON output shares. Their keys are a contract."""

from chains.addresses import Address, Destination
from kubeletdnat.plan.peers import Peer
from kubeletdnat.plan.planner import Outcome
from kubeletdnat.plan.problems import Problem


def destination(key: Destination) -> dict[str, object]:
    """A port of null stands for all traffic to the address."""
    return {"address": key.address, "port": key.port or None}


def translation(key: Destination, to: Address) -> dict[str, object]:
    return {**destination(key), "to": to}


def problem(found: Problem) -> dict[str, object]:
    return {"reason": found.reason, "detail": found.detail, "holder": found.holder or None}


def node(outcome: Outcome) -> dict[str, object]:
    return {
        "name": outcome.node.name,
        "ready": outcome.node.ready,
        "addresses": outcome.wish.addresses,
        "port": outcome.wish.port,
        "targets": outcome.wish.targets,
        "accessAddresses": outcome.access,
        "problems": [problem(found) for found in outcome.problems],
    }


def peer(wanted: Peer) -> dict[str, object]:
    endpoint = str(wanted.endpoint) if wanted.endpoint else None
    return {"name": wanted.name, "allowedIPs": sorted(map(str, wanted.allowed)), "endpoint": endpoint}
