"""The parts that the commands' JSON output shares. Their keys are a contract."""

from collections.abc import Callable

from chains.addresses import Destination
from chains.ruleset import Remap
from kubeletdnat.config import Config
from kubeletdnat.doctor.members import announced
from kubeletdnat.plan.desired import Desired, NodePlan
from kubeletdnat.plan.problems import Problem
from kubeletdnat.plan.topology import Peer


def destination(key: Destination) -> dict[str, object]:
    """A port of null stands for all traffic to the address."""
    return {"address": key.address, "port": key.port or None}


def problem(found: Problem) -> dict[str, object]:
    return {"reason": found.reason, "detail": found.detail, "holder": found.holder or None}


def node(planned: NodePlan) -> dict[str, object]:
    return {
        "name": planned.node.name,
        "ready": planned.node.ready,
        "addresses": planned.addressing.addresses,
        "port": planned.addressing.port,
        "targets": planned.addressing.targets,
        "accessAddresses": planned.access,
        **({"transitAddresses": planned.transit} if planned.transit else {}),
        "problems": [problem(found) for found in planned.problems],
    }


def peer(wanted: Peer) -> dict[str, object]:
    endpoint = str(place) if (place := announced(wanted)) else None
    return {"name": wanted.name, "allowedIPs": sorted(map(str, wanted.allowed)), "endpoint": endpoint}


def remote_networks(
    desired: Desired, config: Config, more: Callable[[Remap], dict[str, object]] = lambda _: {}
) -> dict[str, object]:
    """With no keys at all unless there are any."""
    if not config.remote_networks:
        return {}
    return {
        "remoteNetworks": [
            {"network": each.network, "transit": each.to, **more(each)} for each in config.remote_networks
        ],
        "keptLocal": [{"network": network, "port": port or None} for network, port in desired.frame.exempt],
    }
